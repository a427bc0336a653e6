"""Networks whose triggering is known, drawn without the library's simulator.

Each has 60 people over 60 days, with some 200 uneven ties that are used both ways round.
"""

import numpy as np
import pandas as pd

import contim_ppl as cp

PEOPLE, DAYS, TIES, EVENTS = 60, 60, 200, 6000
KINDS = ["fixed ties", "ties that open and close", "drifting nodes", "late joiners", "office hours"]
OFFICE = 8 / 24, 16 / 24


def in_office(t):
    return (t % 1 > OFFICE[0]) & (t % 1 < OFFICE[1])


def untriggered(kind, size, rng):
    """Sender, receiver and day of a Poisson process, given its hidden ties and activity."""
    ends = np.array([rng.choice(PEOPLE, 2, replace=False) for _ in range(TIES)])
    strength, proposed = rng.gamma(1.0, 1.0, TIES), 40 * size
    tie, t = rng.choice(TIES, proposed, p=strength / strength.sum()), rng.uniform(0, DAYS, proposed)
    way = rng.integers(2, size=proposed)
    sender, receiver = ends[tie, way], ends[tie, 1 - way]
    chance = np.ones(proposed)
    if kind == "ties that open and close":
        length = rng.uniform(0.1, 0.4, TIES) * DAYS
        opens = rng.uniform(-length, DAYS)
        chance = (t > opens[tie]) & (t < (opens + length)[tie])
    elif kind == "drifting nodes":
        period, phase = rng.uniform(0.3, 1.5, PEOPLE) * DAYS, rng.uniform(0, 2 * np.pi, PEOPLE)
        waves = (np.sin(2 * np.pi * t / period[n] + phase[n]) for n in (sender, receiver))
        chance = np.exp(sum(waves) - 2)
    elif kind == "late joiners":
        joins = rng.uniform(-0.2, 0.8, PEOPLE) * DAYS
        chance = t > np.maximum(joins[sender], joins[receiver])
    elif kind == "office hours":
        chance = in_office(t)
    rows = np.flatnonzero(rng.random(proposed) < chance)[:size]
    return sender[rows], receiver[rows], t[rows]


def with_replies(sender, receiver, t, ratio, lag, rng, office=False, end=DAYS):
    """The events and all their descendants. Each has `ratio` replies, at exponential lags.

    In an office, replies are thinned to its hours, and there are still `ratio` on average.
    """
    if office:
        ratio = ratio / in_office(t + rng.exponential(lag, len(t))).mean()
    generations = [(sender, receiver, t)]
    while len(t):
        parent = np.repeat(np.arange(len(t)), rng.poisson(ratio, len(t)))
        t = t[parent] + rng.exponential(lag, len(parent))
        keep = (t < end) & (in_office(t) | (not office))
        sender, receiver, t = receiver[parent][keep], sender[parent][keep], t[keep]
        generations.append((sender, receiver, t))
    return tuple(map(np.concatenate, zip(*generations, strict=True)))


def network(kind, ratio=0.0, lag=1 / 24, seed=0, size=EVENTS, tick="s"):
    """Events of one of the `KINDS`, and the share of them that are replies."""
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    first = untriggered(kind, round(size * (1 - ratio)), rng)
    return _dated(first, with_replies(*first, ratio, lag, rng, kind == "office hours"), tick)


def shuffled(events, ratio=0.0, lag=1 / 24, seed=0, size=15_000, tick="s"):
    """The first events of a real network with their times dealt out anew, and replies added."""
    rng, t = np.random.default_rng(seed), events.t[:size] / events.timeline.day
    first = events.source[:size], events.target[:size], rng.permutation(t)
    return _dated(first, with_replies(*first, ratio, lag, rng, end=t[-1]), tick)


def _dated(first, everything, tick):
    sender, receiver, t = everything
    time = (pd.Timestamp("2024-01-01") + pd.to_timedelta(t, "D")).floor(tick)
    return cp.EdgeEvents(sender, receiver, time), 1 - len(first[2]) / len(t)
