"""The simulator's compiled loop: a Hawkes process as a branching process, in time order.

Through each component of each term, an event at time s has a Poisson process of children with the
rate w·h(t − s), where w is the product of the two ends' weights. By inversion, their lags are
H⁻¹((E₁ + … + Eₙ)/w) for H = ∫h and unit exponentials E. They are proposed for all pairs, at the
highest rhythm and pair effect, and then thinned. The background is the offspring of a root at 0.

Children wait in a heap. So when a partner rule fills in an end, all earlier events are known.
"""

from typing import Any, NamedTuple

import numpy as np

from contim_ppl.building.risk import Presence, is_at_risk, is_within
from contim_ppl.support.compiling import compiled, inner_in_place

# Where an end of a child comes from: its parent, a draw by the nodes' weights, or a partner rule.
FROM_SENDER, FROM_RECEIVER, BY_WEIGHT, BY_RULE = range(4)
NO_ROOM, EXPLODED = -1, -2
_NOBODY, _ROOT = -1, 0
_TRIES = 8

_FIELDS = "sender", "receiver", "term", "component", "label", "parent"
EVENT = np.dtype([*((name, np.int32) for name in _FIELDS), ("t", np.float64)], align=True)


class Tables(NamedTuple):
    """A rate as flat arrays, each of which holds the parts of all terms end to end.

    Attributes:
        ends: For each term and end, its `source`, and the start and row `step` of its `weights`.
        weights: Shape (N, K). For an end that is drawn by weight, running sums from 0.
        terms: A record for each term, with its sizes and where its parts begin.
        knots: Lags, or for a background times, between which h is constant.
        integrals: H at each knot, shape (knots, K).
        groups: Each node's group. `pair` is the pair effect over its highest value, (G, G, K).
        rules: Each component's `Partners.flags`.
        label_sums: The running sums of the label probabilities, from 0.
        rhythm: Over its highest value, at steps of `rhythm_step` from `rhythm_start`. It repeats.
    """

    ends: np.ndarray
    weights: np.ndarray
    terms: np.ndarray
    knots: np.ndarray
    integrals: np.ndarray
    pair: np.ndarray
    groups: np.ndarray
    rules: np.ndarray
    label_sums: np.ndarray
    rhythm: np.ndarray
    rhythm_start: float
    rhythm_step: float


class ContactLists(NamedTuple):
    """Each node's partners so far, `pool[stop[n] - size[n]:stop[n]]`. Node N has everybody's.

    The `observed` events are entered as time passes them, so time must not run back. `used` counts
    those that have been, and the entries of `pool` that are taken.
    """

    observed: np.ndarray
    stop: np.ndarray
    size: np.ndarray
    pool: np.ndarray
    used: np.ndarray


@inner_in_place
def _locate(values: np.ndarray, first: int, size: int, step: int, x: float) -> tuple[int, float]:
    """Which of `size` cells between the values[first::step] holds x, and what part lies below x."""
    if not x > values[first]:
        return 0, 0.0
    cell = 0
    while size > 1:
        half = size >> 1
        cell += half * (values[first + (cell + half) * step] <= x)
        size -= half
    low, high = values[first + cell * step], values[first + (cell + 1) * step]
    return cell, (x - low) / (high - low) if x < high else 1.0


@inner_in_place
def _interpolate(values: np.ndarray, first: int, step: int, place: tuple[int, float]) -> float:
    """The value at a place that `_locate` gave."""
    low = values[first + place[0] * step]
    return low + place[1] * (values[first + (place[0] + 1) * step] - low)


@inner_in_place
def _push(heap: np.ndarray, size: int, t: float) -> int:
    """Sift up: make a hole for time t in a 4-ary heap, and return its place."""
    while size and heap[(size - 1) >> 2].t > t:
        heap[size] = heap[(size - 1) >> 2]
        size = (size - 1) >> 2
    return size


@inner_in_place
def _pop(heap: np.ndarray, size: int) -> None:
    """Sift down: remove the earliest event of the heap, which leaves `size`."""
    hole = 0
    while 4 * hole + 1 < size:
        earliest, t = size, heap[size].t
        for sibling in range(1, 5):
            child = min(4 * hole + sibling, size)
            earliest += (child - earliest) * (heap[child].t < t)  # no branch to mispredict
            t = min(t, heap[child].t)
        if earliest == size:
            break
        heap[hole], hole = heap[earliest], earliest
    heap[hole] = heap[size]


@inner_in_place
def _draw_ends(
    tables: Tables, presence: Presence, index: int, k: int, nodes: tuple, t: float, rng: Any
) -> tuple[int, int, bool]:
    """A proposal's ends, and whether it survives the thinning."""
    step = int((t - tables.rhythm_start) / tables.rhythm_step)
    if rng.random() >= tables.rhythm[step % len(tables.rhythm)]:
        return _NOBODY, _NOBODY, False
    term, size, weights = tables.terms[index], nodes[BY_WEIGHT], tables.weights
    is_kept, sender, receiver = is_within(presence, 0, t), _NOBODY, _NOBODY
    for side in range(2):
        end = tables.ends[index, side]
        node = nodes[end.source]
        if end.source == BY_WEIGHT:
            level = rng.random() * weights[end.weights + size * end.step + k]
            node = _locate(weights, end.weights + k, size, end.step, level)[0]
        is_kept &= node == _NOBODY or is_at_risk(presence, side, node, t)
        sender, receiver = receiver, node
    if term.num_groups:
        one, other = tables.groups[term.groups + sender], tables.groups[term.groups + receiver]
        cell = one * term.num_groups + other
        is_kept &= rng.random() < tables.pair[term.pair + cell * term.components + k]
    return sender, receiver, is_kept and sender != receiver


@inner_in_place
def _queue_children(
    tables: Tables, presence: Presence, parent: tuple, heap: np.ndarray, waiting: int, rng: Any
) -> int:
    """Put the children of a parent on the heap, and return the heap's size."""
    row, sender, receiver, label, start, boost, cap = parent
    knots, integrals, weights = tables.knots, tables.integrals, tables.weights
    nodes = sender, receiver, presence.able.shape[1], _NOBODY  # running sums end in their total
    arrival = rng.standard_exponential()  # it has no memory, so what is left of it carries over
    located, opens, closes = -1, (0, 0.0), (0, 0.0)
    for index in range(len(tables.terms)):
        term, one, other = tables.terms[index], tables.ends[index, 0], tables.ends[index, 1]
        if term.is_background != (row == _ROOT):
            continue
        if located != term.knots:
            located = term.knots
            opens = _locate(knots, located, term.cells, 1, presence.t_start - start)
            closes = _locate(knots, located, term.cells, 1, presence.t_end - start)
        own = one.weights + nodes[one.source] * one.step
        theirs = other.weights + nodes[other.source] * other.step
        width, only = term.components, label if term.by_label else sender if term.by_sender else -1
        for k in range(max(only, 0), width if only < 0 else min(only + 1, width)):
            weight, curve = boost * weights[own + k] * weights[theirs + k], term.integrals + k
            low = _interpolate(integrals, curve, width, opens)
            mass = weight * (_interpolate(integrals, curve, width, closes) - low)
            if not mass < 20 * cap + 1e4:
                return EXPLODED
            while arrival < mass:
                place = _locate(integrals, curve, term.cells, width, low + arrival / weight)
                t = start + _interpolate(knots, located, 1, place)
                i, j, is_kept = _draw_ends(tables, presence, index, k, nodes, t, rng)
                if is_kept:
                    if waiting == len(heap):
                        return NO_ROOM
                    child = heap[_push(heap, waiting, t)]
                    child.sender, child.receiver, child.t = i, j, t
                    child.term, child.component, child.parent = index, k, row
                    waiting += 1
                arrival += rng.standard_exponential()
            arrival -= mass
    return waiting


@inner_in_place
def _enter(contacts: ContactLists, event: Any, directed: bool) -> None:
    """Add an event to its nodes' lists and to everybody's. A full list moves to twice the room."""
    stop, size, pool, used = contacts.stop, contacts.size, contacts.pool, contacts.used
    i, j = event.sender, event.receiver
    if not directed and i > j:
        i, j = j, i
    for listing in range(4):
        owner = i if listing < 2 else len(size) - 1
        if size[owner] & (size[owner] - 1) == 0:
            for place in range(size[owner]):
                pool[used[1] + place] = pool[stop[owner] - size[owner] + place]
            stop[owner] = used[1] + size[owner]
            used[1] += max(2 * size[owner], 1)
        pool[stop[owner]] = j
        stop[owner] += 1
        size[owner] += 1
        i, j = j, i


@inner_in_place
def _draw_partner(
    contacts: ContactLists, presence: Presence, rule: Any, end: int, node: int, t: float, rng: Any
) -> int:
    """One of the rule's candidates (see `partners.shares`); or if it has none, any node at risk.

    A few of its slots are tried by rejection, and then all by reservoir sampling.
    """
    stop, size, pool = contacts.stop, contacts.size, contacts.pool
    most, is_shared, is_active = rule[0], rule[1], rule[2]
    owner = len(size) - 1 if is_active else node
    listed = min(size[owner], most)
    slots, found, picked = listed * (most if is_shared else 1), 0, _NOBODY
    for attempt in range(-_TRIES if slots else 0, slots):
        slot = attempt if attempt >= 0 else int(rng.random() * slots)
        partner = pool[stop[owner] - 1 - slot % listed]
        if is_shared:
            back = slot // listed
            partner = pool[stop[partner] - 1 - back] if back < size[partner] else node
        if partner != node and is_at_risk(presence, end, partner, t):
            if attempt < 0:
                return partner
            found += 1
            picked = partner if rng.random() * found < 1 else picked
    while picked == _NOBODY:
        partner = int(rng.random() * (len(size) - 1))
        if partner != node and is_at_risk(presence, end, partner, t):
            picked = partner
    return picked


@inner_in_place
def _complete(
    event: Any, tables: Tables, presence: Presence, contacts: ContactLists, rng: Any
) -> None:
    """Give an event whose time has come its label, and the end that it left to a partner rule."""
    term, sums, used = tables.terms[event.term], tables.label_sums, contacts.used
    event.label = event.component
    if not term.gives_label:
        event.label = _locate(sums, 0, len(sums) - 1, 1, rng.random())[0]
    if not len(tables.rules):
        return
    while used[0] < len(contacts.observed) and contacts.observed[used[0]].t < event.t:
        _enter(contacts, contacts.observed[used[0]], presence.directed)
        used[0] += 1
    if event.receiver == _NOBODY or event.sender == _NOBODY:
        rule, end = tables.rules[term.rules + 3 * event.component :], int(event.receiver == _NOBODY)
        node = event.sender if end else event.receiver
        partner = _draw_partner(contacts, presence, rule, end, node, event.t, rng)
        event.sender, event.receiver = (node, partner) if end else (partner, node)


@compiled
def branch(
    tables: Tables,
    presence: Presence,
    contacts: ContactLists,
    events: np.ndarray,
    given: int,
    with_background: bool,
    recurse: bool,
    boost: float,
    cap: int,
    heap: np.ndarray,
    rng: Any,
) -> int:
    """Follow the first `given` events, which are the root and some parents, by their children.

    With `recurse`, each child enters the contacts and has children in turn.

    Returns:
        The number of rows of `events` that are filled; or `NO_ROOM`, or `EXPLODED`.
    """
    row, waiting = _ROOT if with_background else _ROOT + 1, 0
    while row < given or waiting:
        event = events[row]
        if row >= given:
            events[row], waiting = heap[0], waiting - 1
            _pop(heap, waiting)
            _complete(event, tables, presence, contacts, rng)
            if recurse and len(tables.rules):
                _enter(contacts, event, presence.directed)
        i, j = np.int64(event.sender), np.int64(event.receiver)
        ways = 1 if presence.directed or row == _ROOT else 2
        for _ in range(ways if recurse or row < given else 0):
            parent = row, i, j, np.int64(event.label), event.t, boost, cap
            waiting = _queue_children(tables, presence, parent, heap, waiting, rng)
            if waiting < 0 or max(row + 1, given) + waiting > len(events):
                return min(waiting, NO_ROOM)
            i, j = j, i
        row += 1
    return row
