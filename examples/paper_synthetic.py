"""The synthetic study of "Continuous-time edge modelling using non-parametric point processes".

50 nodes, two components whose curves are drawn from a Gaussian process, and a window of length 5;
then the same with replies. Both are fitted by vi() and by gibbs(). It prints how well the truth is
recovered, and draws the supplement's Figures 1 and 2 and the reply kernel.
"""

import argparse
import dataclasses
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from benchmarks.protocol import print_table
from scipy.optimize import linear_sum_assignment

import contim_ppl as cp
from contim_ppl.building.risk import RiskSet
from contim_ppl.distributions.simulation import Simulator, with_window

NODES, LENGTH, COMPONENTS = 50, 5.0, 2
BRANCHING_RATIO, MEDIAN_LAG = 0.4, 0.02
METHODS = {"vi": {}, "gibbs": {"num_chains": 2, "num_warmup": 200, "num_samples": 600}}


def share_within(lag):
    """The share of replies that come within a lag: a log-logistic law."""
    return lag**1.5 / (lag**1.5 + MEDIAN_LAG**1.5)


class Study:
    """A true process, events drawn from it, and each event's true cause."""

    def __init__(self, with_replies, seed=0):
        rng, window = np.random.default_rng(seed), cp.EdgeEvents.empty(NODES, 0.0, LENGTH)
        calendar, lags = cp.clocks.calendar(window), cp.clocks.log_lag(window)
        gp = cp.SparseGP(calendar, cp.kernels.RBF(amplitude=2.0, length_scale=0.12))
        self.curve = gp.curve(rng.normal(size=(COMPONENTS, *gp.event_shape)))
        features = rng.gamma(1.0, 1.0, (NODES, COMPONENTS))
        self.features = features / features.mean(axis=0)
        terms = [cp.background(0.4, self.curve, sender=self.features, receiver=self.features)]
        if with_replies:
            kernel = cp.Curve(lags, lags.size * np.diff(share_within(lags.edges)))
            terms.append(cp.excitation(cp.relations.REPLY, BRANCHING_RATIO, kernel))
        self.rate = cp.EdgeProcess(window, terms).rate
        self.causes = Simulator(self.rate, RiskSet(window), rng).run()
        self.events = with_window(window, self.causes.edges)
        self.model = cp.models.np_hp if with_replies else cp.models.np_pp

    def fit(self, method, model=None):
        options = {"components": COMPONENTS, "progress_bar": False, **METHODS[method]}
        return getattr(cp, method)(model or self.model, self.events, **options)

    def background(self, fit):
        """Times, the true curves, draws of the fitted ones, and draws of the node features."""
        weights = fit.rates.factors[0].sender
        weights = weights / weights.mean(axis=1, keepdims=True)
        order = linear_sum_assignment(self.features.T @ weights.mean(axis=0), maximize=True)[1]
        t = fit.derived["time"].to_numpy()
        pairs = self.features.sum(axis=0) ** 2 - (self.features**2).sum(axis=0)
        cells = self.curve.clock.cell_at(t, self.events.timeline)
        true = (self.rate.factors[0].scale * pairs)[:, None] * self.curve.values[:, cells]
        curves = pooled(fit, "background_rate_by_component")[:, order]
        return t, true, curves, weights[..., order]

    def kernel(self, fit):
        """The edges of the fit's lag cells, and the true and drawn replies per event in each."""
        edges = fit.rates.specs[1].clock.edges
        edges = edges[edges < LENGTH]
        draws = pooled(fit, "reply_kernel")[:, : len(edges) - 1] * np.diff(edges)
        return edges, BRANCHING_RATIO * np.diff(share_within(edges)), draws

    def recovery(self, fit):
        """Errors are Σ|posterior mean − truth| / Σ truth; coverage is that of 90% intervals."""
        _, true, curves, features = self.background(fit)
        pairs = {"curves": (true, curves), "features": (self.features, features)}
        if len(self.rate.specs) > 1:
            pairs["kernel"] = self.kernel(fit)[1:]
        scores = {}
        for name, (truth, draws) in pairs.items():
            low, high = np.quantile(draws, [0.05, 0.95], axis=0)
            scores[f"{name} error"] = np.abs(draws.mean(axis=0) - truth).sum() / truth.sum()
            scores[f"{name} coverage"] = ((low <= truth) & (truth <= high)).mean()
        if "kernel" in pairs:
            ratio = pooled(fit, "branching_ratio")
            scores |= {"branching ratio": ratio.mean(), "its sd": ratio.std()}
        return scores

    def checks(self, fit):
        """The residuals' p-values, and how often the likeliest cause is the true one."""
        table = fit.attribution()
        is_triggered = table.parent_probability > table.background
        parent_t = np.where(table.parent.isna(), np.nan, self.events.t[table.parent.fillna(0)])
        is_right = np.where(is_triggered, parent_t == self.causes.parent_t, self.causes.term == 0)
        return {
            "p, all events": fit.residuals().p_value,
            "p, by node": fit.residuals(by="node").p_value,
            "p, by pair": fit.residuals(by="pair").p_value,
            "causes right": is_right.mean(),
            "replies' parents right": (parent_t == self.causes.parent_t)[
                self.causes.term > 0
            ].mean(),
        }

    def as_truth(self, fit):
        """A fit of the same terms that predicts with the true rate."""
        return dataclasses.replace(fit, mean_rate=self.rate.continued())


def pooled(fit, name):
    draws = fit.derived[name].to_numpy()
    return draws.reshape(-1, *draws.shape[2:])


def draw_band(ax, x, draws, colour, label):
    ax.plot(x, draws.mean(axis=0), color=colour, label=label)
    ax.fill_between(x, *np.quantile(draws, [0.05, 0.95], axis=0), color=colour, alpha=0.2, lw=0)


def background_figure(study, fits):
    figure, axes = plt.subplots(2, COMPONENTS, figsize=(9, 6), layout="constrained")
    for number, (method, fit) in enumerate(fits.items()):
        t, true, curves, features = study.background(fit)
        for k, (above, below) in enumerate(axes.T):
            draw_band(above, t, curves[:, k], f"C{number}", method)
            x = study.features[:, k] + 0.02 * number
            below.vlines(
                x, *np.quantile(features[..., k], [0.05, 0.95], axis=0), f"C{number}", lw=1
            )
            below.plot(x, features[..., k].mean(axis=0), ".", color=f"C{number}")
    for k, (above, below) in enumerate(axes.T):
        above.plot(t, true[k], "k--", label="truth")
        above.set(title=f"component {k}", xlabel="time", ylabel="events per unit of time")
        below.axline((0, 0), slope=1, color="black", linestyle="--", linewidth=1)
        below.set(xlabel="true node feature", ylabel="fitted node feature")
    axes[0, 0].legend()
    return figure


def reply_figure(study, fits, wrong):
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    for number, (method, fit) in enumerate(fits.items()):
        edges, true, draws = study.kernel(fit)
        draw_band(left, edges[1:], draws.cumsum(axis=1), f"C{number}", method)
        middle.hist(pooled(fit, "branching_ratio"), 25, density=True, alpha=0.5)
    left.plot(edges[1:], true.cumsum(), "k--", label="truth")
    left.set(xscale="log", xlabel="lag", ylabel="replies per event within the lag")
    left.legend()
    middle.axvline(BRANCHING_RATIO, color="black", linestyle="--")
    middle.set(xlabel="branching ratio", yticks=[])
    for fit in (fits["vi"], wrong):
        fit.residuals(by="pair").plot(right, fit.model)
    right.set_title("residuals by pair", size="medium")
    return figure


def rounded(scores):
    return {name: f"{value:.3g}" for name, value in scores.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "docs/figures")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    studies = {"background": Study(with_replies=False), "replies": Study(with_replies=True)}
    fits = {
        name: {method: study.fit(method) for method in METHODS} for name, study in studies.items()
    }
    print_table(
        [
            {"data": f"{name}, {len(study.events):,} events", "method": method}
            | rounded(study.recovery(fit))
            for name, study in studies.items()
            for method, fit in fits[name].items()
        ]
    )
    study, right = studies["replies"], fits["replies"]
    wrong = study.fit("vi", cp.models.np_pp)
    rivals = {"true parameters": study.as_truth(right["vi"])}
    rivals |= {f"np_hp by {method}": fit for method, fit in right.items()} | {"np_pp by vi": wrong}
    print_table([{"rate": name} | rounded(study.checks(fit)) for name, fit in rivals.items()])
    figure = background_figure(studies["background"], fits["background"])
    figure.savefig(folder / "synthetic-background.png", dpi=80)
    reply_figure(study, right, wrong).savefig(folder / "synthetic-replies.png", dpi=80)


if __name__ == "__main__":
    main()
