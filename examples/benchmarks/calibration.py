"""Are the intervals honest? Calibration of `gibbs` and coverage of `vi`, on simulated data.

Run with `python examples/benchmarks/calibration.py`. It prints two Markdown tables.
"""

import itertools
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator

import jax
import numpy as np
from numpyro.infer import Predictive
from scipy import stats

import contim_ppl as cp
from contim_ppl.building.terms import Term
from contim_ppl.inference.assembly.draws import rate_of
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.state import State
from contim_ppl.inference.sampling.chain import Chain
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.support.arrays import numerics

RANKED_REPLICATES, WARMUP, RANKS, THINNING = 200, 60, 20, 8
COVERAGE_REPLICATES, LEVEL = 100, 0.9


def random_events(nodes: int, size: int, end: int) -> cp.EdgeEvents:
    """Events at whole times, which only serve to scale a model's priors and clocks."""
    rng = np.random.default_rng(0)
    sender = rng.integers(nodes, size=size)
    receiver = (sender + rng.integers(1, nodes, size)) % nodes
    return cp.EdgeEvents(sender, receiver, rng.integers(end + 1, size=size), start=0, end=end)


def from_the_prior(engine: Engine, fewest: int, most: int) -> Iterator[tuple]:
    """Sites and rate of prior draws, with their events. Selecting on the events biases no rank."""
    program = engine.plan.program
    draws = Predictive(program.model, num_samples=2000, return_sites=list(program.shapes))(
        jax.random.key(1), program.events, **program.options
    )
    draws = jax.tree.map(np.asarray, draws)
    rates = rate_of(engine.factor_map, draws, 2000)
    for index in range(2000):
        rate = rates.draw(index)
        terms = [
            Term(spec, factors._replace(curve=cp.Curve(spec.clock, factors.curve)))
            for spec, factors in zip(rate.specs, rate.factors, strict=True)
        ]
        process = cp.EdgeProcess(program.events, terms)
        try:
            events = process.simulate(index, max_events=most)
        except cp.ExplosionError:
            continue
        if len(events) >= fewest:
            yield {name: value[index] for name, value in draws.items()}, process, events


def quantities(engine: Engine, state: State) -> dict[str, float]:
    """Things that do not depend on the order of the components."""
    rate, found = state.rate(), {}
    for term, (spec, factors) in enumerate(zip(rate.specs, rate.factors, strict=True)):
        found[f"{spec.name}: expected events"] = state.terms[term].expected().sum()
        found[f"{spec.name}: scale"] = factors.scale.sum()
        found[f"{spec.name}: first node's weight"] = factors.sender[0].sum()
        found[f"{spec.name}: scaled curve, first cell"] = factors.scale @ factors.curve[:, 0]
        found[f"{spec.name}: curve, middle cell"] = factors.curve[:, spec.clock.size // 2].sum()
    found["kernel hyperparameters"] = sum(log.sum() for log in engine.hyper_logs(state).values())
    expected = sum(state.terms[term].expected().sum() for term in range(len(rate.specs)))
    found["log likelihood"] = engine.allocate(state).log_sum - expected
    return found


def simulation_based_calibration(replicates: int = RANKED_REPLICATES) -> None:
    """The truth's rank among the draws of a chain that never saw it must be uniform."""
    rng, ranks = np.random.default_rng(0), defaultdict(list)
    with numerics():
        reference = Engine.of(cp.models.np_hp, random_events(4, 20, 12), {"components": 2})
        for values, _, events in itertools.islice(from_the_prior(reference, 1, 64), replicates):
            engine = Engine(reference.factor_map, events)
            chain, draws = Chain(engine, rng, WARMUP), []
            for sweep in range(1, WARMUP + (RANKS - 1) * THINNING + 1):
                chain.step()
                if sweep > WARMUP and (sweep - WARMUP) % THINNING == 0:
                    draws.append(quantities(engine, chain.state))
            for name, truth in quantities(engine, engine.state_at(values)).items():
                ranks[name].append(sum(draw[name] < truth for draw in draws))
    print("| quantity | replicates | ranks by fifths | χ² p-value | inside the central 90% |")
    print("|---|---|---|---|---|")
    for name, own in ranks.items():
        fifths = np.bincount(np.array(own) * 5 // RANKS, minlength=5)
        inside = np.mean([0 < rank < RANKS - 1 for rank in own])
        cells = len(own), " ".join(map(str, fifths)), f"{stats.chisquare(fifths).pvalue:.3f}"
        print(f"| {name} | {' | '.join(map(str, cells))} | {inside:.0%} |")


def smooth_truth(seed: int) -> tuple[cp.EdgeProcess, cp.EdgeEvents]:
    """Two waves of activity and replies with a power-law tail: no draw of the model's prior."""
    rng, window = np.random.default_rng(seed), cp.EdgeEvents.empty(30, 0.0, 100.0)
    days, lags = cp.clocks.calendar(window, 1000), cp.clocks.log_lag(window, 200)
    phase = 2 * np.pi * (days.centres * [[0.01], [0.025]] + rng.random((2, 1)))
    pi, v = rng.gamma(1.0, 1.0, (30, 2)), rng.uniform(0.5, 1.5, 30)
    kernel = -np.diff((1 + lags.edges / 0.2) ** -0.7) * lags.size
    terms = [
        cp.background(0.01, cp.Curve(days, 1 + 0.7 * np.sin(phase)), sender=pi, receiver=pi),
        cp.excitation(cp.relations.REPLY, 0.4, cp.Curve(lags, kernel), sender=v, receiver=v),
    ]
    process = cp.EdgeProcess(window, terms)
    return process, process.simulate(seed)


def true_summaries(process: cp.EdgeProcess, events: cp.EdgeEvents, fit: cp.Fit) -> dict:
    """The total background rate and the mean kernel, averaged within the cells of the fit."""
    (background, reply), truth = process.rate.factors, {}
    pairs = background.sender.sum(axis=0) ** 2 - (background.sender**2).sum(axis=0)
    # The fit's kernel is that of a typical trigger: each counts by the lag cells left to it.
    lags = fit.rates.specs[1].clock
    left = np.interp(events.t_end - events.t, lags.edges, np.arange(lags.size + 1))
    triggers = left @ (reply.sender[events.source] * reply.sender[events.target]) / left.sum()
    for term, (name, weight) in enumerate([("background_rate", pairs), ("reply_kernel", triggers)]):
        spec = process.rate.specs[term]
        mass = weight @ heights(spec, process.rate.factors[term]) * np.diff(spec.clock.edges)
        edges = fit.rates.specs[term].clock.edges[: fit.derived[name].shape[-1] + 1]
        running = np.interp(edges, spec.clock.edges, np.append(0, np.cumsum(mass)))
        truth[name] = np.diff(running) / np.diff(edges)
    return truth | {"whole_branching_ratio": mass.sum()}


def coverage(title: str, cases: Iterator[tuple], **options: int) -> None:
    """One row: how often `vi`'s central intervals hold the truth, with its standard error."""
    covered, sizes = defaultdict(list), []
    for process, events in cases:
        fit = cp.vi(cp.models.np_hp, events, progress_bar=False, **options)
        sizes.append(len(events))
        for name, truth in true_summaries(process, events, fit).items():
            bounds = fit.derived[name].quantile(
                [(1 - LEVEL) / 2, (1 + LEVEL) / 2], ("chain", "draw")
            )
            covered[name].append(np.mean((bounds[0].data <= truth) & (truth <= bounds[1].data)))
    cells = [f"{np.mean(own):.0%} ± {stats.sem(own):.0%}" for own in covered.values()]
    print(f"| {title} | {len(sizes)} | {np.median(sizes):,.0f} | {' | '.join(cells)} |", flush=True)


def variational_coverage(replicates: int = COVERAGE_REPLICATES) -> None:
    """Coverage where the model is right, and where it only approximates the truth."""
    print(
        "| truth | data sets | median events | background rate | kernel | whole branching ratio |"
    )
    print("|---|---|---|---|---|---|")
    for size in (2, 1):
        with numerics():
            engine = Engine.of(
                cp.models.np_hp, random_events(30, 2000, 10**5), {"components": size}
            )
            drawn = list(itertools.islice(from_the_prior(engine, 1000, 8000), replicates))
        coverage(f"drawn from the prior, K={size}", (case[1:] for case in drawn), components=size)
    coverage("waves and a power law; defaults", map(smooth_truth, range(replicates)))


if __name__ == "__main__":
    warnings.simplefilter("ignore", cp.DataWarning)
    for table in (variational_coverage, simulation_based_calibration):
        began = time.process_time()
        table()
        print(f"\n{time.process_time() - began:.0f} CPU seconds\n")
