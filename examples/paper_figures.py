"""Figures 3 to 6 of the ConTIM paper's supplement, and the other plots of a fit.

Each network is cut to its first 10,000 events and fitted with five components. The networks
come from `cp.datasets`, which downloads them unless CONTIM_PPL_DATA names their folder.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt

import contim_ppl as cp

NETWORKS = ["email", "college", "overflow", "ubuntu"]
EVENTS = 10_000
UBUNTU_START = 1_280_275_200  # 28 July 2010; a few stray rows come months earlier


def first_events(name):
    with warnings.catch_warnings(action="ignore", category=cp.DataWarning):
        frame = getattr(cp.datasets, name)().to_frame()
        frame = frame[frame.time >= UBUNTU_START] if name == "ubuntu" else frame
        return cp.EdgeEvents.from_frame(frame[:EVENTS], unit="s")


def fitted(model, events):
    return cp.vi(model, events, progress_bar=False)


def save(path, panels, columns=2):
    """Draw panels, each a title and a function of `ax`, as one figure."""
    rows = -(-len(panels) // columns)
    figure, axes = plt.subplots(
        rows, columns, figsize=(6 * columns, 3 * rows), layout="constrained", squeeze=False
    )
    for ax, (title, plot) in zip(axes.flat, panels.items(), strict=True):
        plot(ax=ax).set_title(title)
    figure.savefig(path, dpi=70)
    plt.close(figure)
    print(path)


def supplement(folder, clustered, plain):
    for plot in ("background_share", "labels", "background"):
        panels = {name: getattr(fit, f"plot_{plot}") for name, fit in clustered.items()}
        save(folder / f"paper-{plot.replace('_', '-')}.png", panels)
    save(folder / "paper-kernels.png", {name: fit.plot_kernels for name, fit in plain.items()})


def gallery(folder, plain):
    fit = fitted(cp.models.relational, plain.events)
    print(fit.summary())
    plots = ["plot_kernels", "plot_rhythm", "plot_elbo"]
    panels = {f"relational: {plot}()": getattr(fit, plot) for plot in plots}
    save(
        folder / "fit-plots.png",
        panels | {"np_hp: plot_nodes()": partial(plain.plot_nodes, top=20)},
    )
    check = fit.predictive_check(one_step=True, progress_bar=False)
    print(check)

    def residuals(ax):
        for by in (None, "node", "pair"):
            fit.residuals(by=by).plot(ax, f"by {by}" if by else "all events")
        return ax

    panels = {f'check.plot("{name}")': partial(check.plot, name) for name in check.histograms}
    save(folder / "fit-checks.png", {"residuals.plot()": residuals} | panels)


def fan(folder, fit):
    with warnings.catch_warnings(action="ignore", category=cp.DataWarning):
        college, start = cp.datasets.college(), fit.events.end
    plot = partial(fit.forecast(college, start, start + 86_400).plot, observed=college)
    save(folder / "forecast-fan.png", {"college: the next day": plot}, columns=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "docs/figures")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    networks = {name: first_events(name) for name in NETWORKS}
    clustered, plain = (
        {name: fitted(model, events) for name, events in networks.items()}
        for model in (cp.models.np_hp_c, cp.models.np_hp)
    )
    supplement(folder, clustered, plain)
    gallery(folder, plain["college"])
    fan(folder, clustered["college"])


if __name__ == "__main__":
    main()
