"""How `vi(np_hp)` grows with events and nodes, on simulated networks. Sizes are events:nodes."""

import sys
import time

from fresh import fresh
from protocol import print_table
from synthetic import network

import contim_ppl as cp

SIZES = ["1e6:1e4", "1e6:1e5", "1e7:1e4", "1e7:1e6"]


def run(events, nodes):
    data, began = network(events, nodes), time.process_time()
    fit = cp.vi(cp.models.np_hp, data, progress_bar=False)
    return {
        "events": f"{len(data):,}",
        "nodes": f"{nodes:,}",
        "sweeps": len(fit.elbo) - 1,
        "s": f"{time.process_time() - began:.0f}",
    }


def main():
    sizes = [[int(float(part)) for part in size.split(":")] for size in sys.argv[1:] or SIZES]
    results = [fresh(run, *size) for size in sizes]
    print_table([row | {"GB": f"{memory:.1f}"} for row, memory in results])


if __name__ == "__main__":
    main()
