"""`vi(multivariate_hawkes)` beside tick's EM, on the noise paper's design with no noise.

Neither is told the decay. It needs the `benchmark` extra.
"""

import numpy as np
from noise_designs import paper, relative_error
from protocol import print_table, timed
from tick.hawkes import HawkesEM

import contim_ppl as cp


def tick_em(timestamps):
    learner = HawkesEM(kernel_support=10.0, kernel_size=20)
    learner.fit(timestamps)
    return learner.get_kernel_norms()


def main():
    truth, streams = paper(np.random.default_rng(2027), 0.0)
    timestamps, vi = streams.to_tick(), cp.vi
    methods = {
        "`vi(multivariate_hawkes)`": lambda: (
            vi(cp.models.multivariate_hawkes, streams, progress_bar=False).excitation
        ),
        "tick's `HawkesEM`, support 10, 20 bins": lambda: tick_em(timestamps),
    }
    rows = []
    for name, method in methods.items():
        estimate, seconds = timed(method)
        error = relative_error(estimate, truth)
        rows.append({"method": name, "error": f"{error:.3f}", "CPU s": f"{seconds:.1f}"})
    print_table(rows)


if __name__ == "__main__":
    main()
