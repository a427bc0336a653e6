"""A table like Table 1 of the supplement to "Continuous-time edge modelling using non-parametric
point processes": held-out log-likelihood and link AUC on four networks, split 70/30 in time.

AUC is given over the whole test period, forecast at once, and over rolling weeks. Entries are the
mean and standard error over seeds. The paper does not say how its AUCs were measured, so they
cannot be compared with these directly. By default it runs College with two seeds; the full table
is `--data email college overflow ubuntu --seeds 3`.
"""

import argparse
import warnings

import numpy as np
from benchmarks import protocol

import contim_ppl as cp
from contim_ppl.forecasting.comparison import link_scores

DATA = ("email", "college", "overflow", "ubuntu")
MODELS = ("np_pp", "np_hp", "np_hp_c", "constant_background")
PUBLISHED_AUC = {
    "np_pp": (78.16, 79.71, 89.15, 86.77),
    "np_hp": (81.78, 81.57, 89.58, 86.78),
    "np_hp_c": (85.29, 82.17, 89.91, 88.02),
}


def scores(model: str, train: cp.EdgeEvents, test: cp.EdgeEvents, seed: int, weeks: int) -> list:
    """The log-likelihood per event, and the two AUCs in per cent."""
    fit = cp.vi(getattr(cp.models, model), train, seed=seed, num_samples=4, progress_bar=False)
    aucs = [
        link_scores({model: fit}, test, window, seed, weeks)[model]["auc"].mean()
        for window in (test.end - test.start, "7 days")
    ]
    return [fit.log_likelihood(test) / len(test), *(100 * auc for auc in aucs)]


def shown(values: np.ndarray) -> str:
    """The mean, with its standard error if there are several values."""
    error = f" ± {values.std(ddof=1) / np.sqrt(len(values)):.2f}" if len(values) > 1 else ""
    return f"{values.mean():.2f}{error}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=DATA, default=["college"])
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "relational"], default=MODELS)
    parser.add_argument("--seeds", type=int, default=2, help="how many fits of each model")
    parser.add_argument("--weeks", type=int, default=8, help="how many, evenly spread")
    options = parser.parse_args()
    warnings.simplefilter("ignore", cp.ExplosionWarning)  # only the order of the pairs counts
    for name in options.data:
        train, test = protocol.load(name)
        rows = []
        for model in options.models:
            runs = [
                scores(model, train, test, seed, options.weeks) for seed in range(options.seeds)
            ]
            columns = "log-likelihood per event", "AUC, whole period", "AUC, rolling weeks"
            row = {name: model, **dict(zip(columns, map(shown, np.transpose(runs)), strict=True))}
            published = PUBLISHED_AUC[model][DATA.index(name)] if model in PUBLISHED_AUC else ""
            rows.append(row | {"published AUC (protocol unknown)": published})
        protocol.print_table(rows)


if __name__ == "__main__":
    main()
