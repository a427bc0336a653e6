"""Geweke's test, restarted from the prior so that the replicates are independent.

Sites drawn from the prior are an exact posterior draw for the events simulated from them. A correct
transition keeps that so, and then every statistic has the same distribution before and after it.
This holds for each set of events, so leaving out those with too many biases nothing.
"""

import numpy as np
from sampler_programs import prior_draws
from scipy.special import ndtri
from scipy.stats import rankdata

import contim_ppl as cp
from contim_ppl.distributions.simulation import Simulator, with_window
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.sampling.chain import Chain
from contim_ppl.support.arrays import numerics

LIMIT = 5.0  # standard errors: one false alarm in 1.7 million statistics
MOST_EVENTS = 60  # with history, within the smallest compiled size


def shifts(before, after):
    """For each statistic, the largest paired z-score of its normal scores or their squares.

    Both arguments map names to arrays with the replicates on the first axis.
    """
    worst = {}
    for name in before:
        both = np.concatenate([before[name], after[name]])
        assert not np.isnan(both).any(), name
        scores = ndtri(rankdata(both.reshape(len(both), -1), axis=0) / (len(both) + 1))
        change = np.subtract(*np.split(np.hstack([scores, scores**2]), 2))
        # Dividing by the root sum of squares keeps the tails light even if few replicates move.
        worst[name] = np.abs(change.sum(axis=0) / np.sqrt((change**2).sum(axis=0) + 1e-300)).max()
    return worst


def failures(before, after):
    """The statistics whose distribution changed."""
    return {name: round(z, 1) for name, z in shifts(before, after).items() if z > LIMIT}


def with_tuning(state, tuned):
    """A state with the step sizes and proposals of another."""
    weights = {n: w._replace(proposal=tuned.weights[n].proposal) for n, w in state.weights.items()}
    curves = {
        name: state.curves[name]._replace(leapfrog=own.leapfrog, proposals=own.proposals)
        for name, own in tuned.curves.items()
    }
    return state._replace(weights=weights, curves=curves)


class Geweke:
    """Exact joint draws of a model's sites, labels and events, to try transitions on."""

    def __init__(self, model, events, size, **options):
        rng, self.cases = np.random.default_rng(0), []
        with numerics():
            reference = Engine.of(model, events, options)
            draws, rates = prior_draws(model, events, 3 * size, **options)
            self.sites = [name for name in draws if name != reference.plan.labels]
            # Step sizes and metrics must not depend on the state that they are used on.
            chain = Chain(reference, rng, 20, {name: draws[name][-1] for name in self.sites})
            for _ in range(20):
                chain.step()
            self._tuned = chain.state
            for index in range(3 * size - 1):
                values = {name: draws[name][index] for name in self.sites}
                self._add(reference, values, rates.draw(index), rng)
                if len(self.cases) == size:
                    return
        raise AssertionError("Most prior draws explode, which leaves too few replicates.")

    def _add(self, reference, values, rate, rng):
        probs, history = rate.label_probs, reference.risk.history
        labels = None if probs is None else rng.choice(len(probs), len(history), p=probs)
        try:
            brood = Simulator(rate, reference.risk, rng, MOST_EVENTS - len(history)).run(labels)
        except cp.ExplosionError:
            return
        if not len(brood.t):
            return
        engine = Engine(reference.factor_map, with_window(reference.events, brood.edges))
        state = with_tuning(engine.state_at(values), self._tuned)
        if labels is not None:
            state = _with_true_labels(engine, state, brood, np.concatenate([labels, brood.label]))
        self.cases.append((engine, state, self._statistics(engine, state)))

    def run(self, sweeps=2, size=None, **settings):
        """Statistics before and after some sweeps from each of the first `size` draws."""
        rng, rows = np.random.default_rng(1), []
        with numerics():
            for engine, state, before in self.cases[:size]:
                for _ in range(sweeps):
                    state = engine.sweep(state, rng, **settings)
                rows.append((before, self._statistics(engine, state)))
        return [
            {name: np.array([row[name] for row in side]) for name in side[0]}
            for side in zip(*rows, strict=True)
        ]

    def _statistics(self, engine, state):
        """The sites, and functions of sites and events that a wrong update must disturb."""
        values = engine.sites(state)
        found = {name: values[name] for name in self.sites}
        found |= {f"{n} pooled": np.log(np.abs(values[n])).sum() for n in self.sites}
        rate, count = state.rate(), len(engine.risk.scored)
        _, log_sum, counts = engine.allocate(state)
        expected = [state.terms[term].expected() for term in range(len(rate.specs))]
        for spec, factors, mean, own in zip(
            rate.specs, rate.factors, expected, counts, strict=True
        ):
            found[f"{spec.name} expected"] = mean / count
            found[f"{spec.name} residual"] = (own.scale - mean) / np.sqrt(mean + 0.1)
            if factors.curve is not None:
                found[f"{spec.name} curve"] = factors.scale @ factors.curve
        total = sum(map(np.sum, expected))
        found |= {"residual": (count - total) / np.sqrt(count), "likelihood": log_sum - total}
        if state.labels is not None:
            kernels = rate.factors[rate.labelled_reply]
            strength = kernels.scale * kernels.curve.mean(axis=1)
            found["labels"] = state.labels.labels.mean(axis=0)
            found["labels by strength"] = state.labels.labels.mean(axis=0)[strength.argmax()]
            found["labels by probability"] = state.labels.labels.mean(axis=0)[
                rate.label_probs.argmax()
            ]
        return found


def _with_true_labels(engine, state, brood, labels):
    """Labels and parents are part of the chain's state, so they start from the truth too."""
    events, rate = engine.events, state.rate()
    term, spec = rate.labelled_reply, rate.specs[rate.labelled_reply]
    replies = brood.at(brood.term == term)
    is_parent = (events.t == replies.parent_t[:, None]) & (
        events.source == replies.receiver[:, None]
    )
    parent = (is_parent & (events.target == replies.sender[:, None])).argmax(axis=1)
    children = np.zeros((len(events.t), spec.clock.size))
    np.add.at(
        children, (parent, np.searchsorted(spec.clock.edges[1:], replies.t - replies.parent_t)), 1
    )
    ways = engine.allocator._directions
    children = tuple(children[way.parents.parent, way.parents.cell] for way in ways)
    assert sum(map(np.sum, children)) == len(replies.t)
    own = state.labels._replace(labels=np.eye(spec.components)[labels], children=children)
    return state._replace(labels=own).with_terms()
