"""Terms of the rate. Each is a sum over components of a product of factors."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.tree_util import register_dataclass

from contim_ppl.building.clocks import Clock
from contim_ppl.building.curves import Curve, SigmoidCurve
from contim_ppl.building.partners import Partners
from contim_ppl.building.relations import Relation
from contim_ppl.support.arrays import Array, namespace

T = TypeVar("T")


class Slots(NamedTuple, Generic[T]):
    """One thing for each factor of a term, or None where the term lacks that factor.

    As arrays, for K components, N nodes, G groups and C cells, their shapes are (K,), (N, K),
    (N, K), (G, G, K) and (K, C).
    """

    scale: T
    sender: T
    receiver: T
    pair: T
    curve: T


Factors = Slots[Array]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TermSpec:
    """All that is fixed about a term. A term with no relation is a background."""

    name: str
    components: int
    relation: Relation | None = None
    clock: Clock | None = None
    partners: tuple[Partners, ...] = ()
    groups: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    labelled: bool = False

    @property
    def num_groups(self) -> int:
        """Number of groups of the pair effect; 1 with none."""
        return max(self.groups, default=0) + 1

    @property
    def by_type(self) -> bool:
        """Whether component k counts only the triggers of type k: those of a sender, or a label."""
        return self.relation is not None and (self.relation.by_sender or self.labelled)

    def expand(self, slot: str, value: Array, draw_axes: int = 0) -> Array:
        """A slot's value as the program gave it, broadcast to the factor's full shape."""
        if value is None:
            return None
        xp = namespace(value)
        value = xp.asarray(value)
        before = value.shape[: draw_axes + {"pair": 2, "sender": 1, "receiver": 1}.get(slot, 0)]
        after = value.shape[-1:] if slot == "curve" else ()
        shape = (*before, self.components, *after)
        if value.shape == shape:
            return value
        return xp.broadcast_to(value.reshape(*before, -1, *after), shape)


@register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """A term as the program wrote it. Build one with `background` or `excitation`."""

    spec: TermSpec
    slots: Slots[Any]

    def factors(self) -> Factors:
        """The factors as arrays of their full shapes."""
        curve = self.slots.curve
        values = self.slots._replace(curve=curve and curve.values)
        return Slots(*map(self.spec.expand, Slots._fields, values))


class GroupEffect(NamedTuple):
    """Multiplies the pair i→j by `matrix[groups[i], groups[j]]`.

    Attributes:
        groups: Each node's group, in node order (see `EdgeEvents.node_values`). Groups are
            numbered in the sorted order of their labels.
        matrix: Shape (G, G) or (G, G, components).
    """

    groups: Any
    matrix: Array


def same_group(groups: Any, ratio: Array) -> GroupEffect:
    """Multiplies pairs within a group by `ratio`: a number, a site, or one per component."""
    xp = namespace(ratio)
    within = np.eye(len(np.unique(groups)), dtype=bool)[..., None]
    return GroupEffect(groups, xp.where(within, ratio, 1.0))


def background(
    scale: Array = 1.0,
    curve: Curve | SigmoidCurve | None = None,
    *,
    sender: Array = None,
    receiver: Array = None,
    pair: GroupEffect | None = None,
    labelled: bool = False,
    name: str = "background",
) -> Term:
    """The rate Σₖ scaleₖ · senderᵢₖ · receiverⱼₖ · pairᵢⱼₖ · curveₖ(t) of events with no trigger.

    Args:
        scale: Events per pair and unit of model time; a number or shape (K,).
        curve: On a calendar or periodic clock. Constant by default.
        sender: Node weights, shape (N,) or (N, K). So is `receiver`, which may be the same array.
        pair: An effect of the two nodes' groups.
        labelled: Whether an event of component k gets label k. See `Labels`.
        name: What the term is called in results.
    """
    if curve is not None and _clock_of(curve, name).kind == "lag":
        raise ValueError(f"Term {name!r} is a background: give it a calendar or periodic clock.")
    return _term(name, None, (), labelled, Slots(scale, sender, receiver, pair, curve))


def excitation(
    relation: Relation,
    scale: Array,
    curve: Curve | SigmoidCurve,
    *,
    sender: Array = None,
    receiver: Array = None,
    pair: GroupEffect | None = None,
    partners: Sequence[Partners] = (),
    labelled: bool = False,
    name: str | None = None,
) -> Term:
    """The rate Σₘ Σₖ scaleₖ · senderᵢₖ · receiverⱼₖ · pairᵢⱼₖ · kernelₖ(t − tₘ), over triggers m.

    A kernel is the curve times its lag clock's envelope, so its integral is the curve's mean.

    Args:
        relation: Which earlier events are triggers, such as `cp.relations.REPLY`.
        scale: Offspring per trigger and excited pair; a number or shape (K,).
        curve: On a lag clock.
        sender: Weights of the excited pair's sender, shape (N,) or (N, K). So is `receiver`.
        pair: An effect of the two nodes' groups.
        partners: For a relation that leaves one end open, one rule of `cp.partners` per component.
            The open end is then shared out by the rule, and `scale` is offspring per trigger.
        labelled: Whether a trigger with label k excites through component k alone. See `Labels`.
        name: What the term is called in results; the relation's name by default.
    """
    if not isinstance(relation, Relation):
        raise TypeError(f"{relation!r} is not a relation. Take one from cp.relations.")
    name, slots = name or relation.name, Slots(scale, sender, receiver, pair, curve)
    if _clock_of(curve, name).kind != "lag":
        raise ValueError(f"Term {name!r} is an excitation: give it a log_lag or linear_lag clock.")
    free = relation.free
    if partners and (len(free) != 1 or pair or getattr(slots, free[0]) is not None):
        raise ValueError(
            f"Term {name!r} has partner rules, which decide the open end alone. It needs a "
            "relation with one open end, and takes no weights on that end and no pair effect."
        )
    is_reply = relation.target == ("receiver", "sender")
    if labelled and (not is_reply or pair or sender is not None or receiver is not None):
        raise ValueError(
            f"Term {name!r} is labelled, which works for replies with a scale and a curve only. "
            "Put weights, pair effects and other relations in terms of their own."
        )
    return _term(name, relation, tuple(partners), labelled, slots)


def _clock_of(curve: Any, name: str) -> Clock:
    if not isinstance(curve, Curve | SigmoidCurve):
        raise TypeError(
            f"The curve of term {name!r} is a {type(curve).__name__}. Pass the result of "
            "cp.sample_curve, of SparseGP.curve, or cp.Curve(clock, values)."
        )
    return curve.clock


def _term(
    name: str,
    relation: Relation | None,
    partners: tuple[Partners, ...],
    labelled: bool,
    slots: Slots[Any],
) -> Term:
    groups: tuple[int, ...] = ()
    curve = slots.curve
    if slots.pair is not None:
        labels, index = np.unique(slots.pair.groups, return_inverse=True)
        groups, slots = tuple(index.tolist()), slots._replace(pair=slots.pair.matrix)
        if np.shape(slots.pair)[:2] != (len(labels),) * 2:
            raise ValueError(
                f"Term {name!r} has {len(labels)} groups but a pair matrix of shape "
                f"{np.shape(slots.pair)}. Give one row and one column per group."
            )
    if isinstance(curve, Curve) and np.shape(curve.values)[-1:] != (curve.clock.size,):
        raise ValueError(f"The curve of term {name!r} needs {curve.clock.size} values per row.")
    rows = curve and (curve.values if isinstance(curve, Curve) else curve.coefficients)
    shapes = {
        "scale": np.shape(slots.scale),
        "sender": np.shape(slots.sender)[1:],
        "receiver": np.shape(slots.receiver)[1:],
        "pair": np.shape(slots.pair)[2:],
        "curve": np.shape(rows)[:-1],
        "partners": (len(partners),) if partners else (),
    }
    shapes = {slot: shape for slot, shape in shapes.items() if shape not in [(), (1,)]}
    distinct = set(shapes.values()) or {(1,)}
    if len(distinct) > 1 or len(shape := distinct.pop()) > 1 or 0 < len(partners) < shape[0]:
        raise ValueError(
            f"The factors of term {name!r} disagree on its components: {shapes}. Give the scale "
            "shape (K,), weights (nodes, K), the curve K rows and K partner rules."
        )
    clock = curve and curve.clock
    return Term(TermSpec(name, shape[0], relation, clock, partners, groups, labelled), slots)
