"""Held-out log-likelihood per event of every model, and of `relational` less some parts."""

from functools import partial

import protocol
from protocol import print_table

import contim_ppl as cp

DATA = ["reality", "enron", "mid", "college", "email"]
PAPER = ["np_pp", "np_hp", "np_hp_c", "constant_background", "exponential_hawkes"]
MODELS = {f"`{name}`": getattr(cp.models, name) for name in PAPER} | {
    "`relational`, no partner rules or rhythm": partial(
        cp.models.relational, period=None, rules=[cp.partners.anyone()]
    ),
    "`relational`, no rhythm": partial(cp.models.relational, period=None),
    "`relational`": cp.models.relational,
}


def main():
    splits, rows = {name: protocol.load(name) for name in DATA}, []
    for title, model in MODELS.items():
        rows.append({"model": title})
        for name, (train, test) in splits.items():
            fit = cp.vi(model, train, num_samples=16, progress_bar=False)
            rows[-1][name] = f"{fit.log_likelihood(test) / len(test):.2f}"
    print_table(rows)


if __name__ == "__main__":
    main()
