"""Do buys and sells of bitcoin excite each other, and does the answer survive a bad clock?

The data are 5,000 Mt. Gox trades of 20 April 2013, published by J. Heusser. Their cumulants
never level off, so `nphc` rightly warns that slow swings of activity count as excitation.

    CONTIM_PPL_DATA=folder python examples/mtgox.py [figure.png]
"""

import os
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import contim_ppl as cp

path = Path(os.environ.get("CONTIM_PPL_DATA", ".")) / "mtgox_all_trades.csv"
if not path.exists():
    sys.exit("Set CONTIM_PPL_DATA to the folder that holds mtgox_all_trades.csv.")
trades = pd.read_csv(path, parse_dates=["t"])
# One order often fills several offers in the same second. Count it once.
orders = trades.drop_duplicates(["t", "d.type_str"])
seconds = (orders["t"] - orders["t"].min()).dt.total_seconds()
streams = cp.EventStreams(orders["d.type_str"], seconds, unit="s")
print(streams)

versions = {
    "as recorded": streams,
    "jitter of sd 5 s": cp.translate(streams, sd=5),
    "bids 20 s late": cp.translate(streams, offset={"ask": 0, "bid": 20}),
}
figure, axes = plt.subplots(1, 4, figsize=(13, 2.9), layout="constrained")
cp.plot_cumulants(streams, ax=axes[0])
for ax, (name, version) in zip(axes[1:], versions.items(), strict=True):
    fit = cp.nphc(version)
    print(f"\n{name}: {fit}", fit.to_frame().round(2).to_string(index=False), sep="\n")
    cp.plot_excitation(fit, vmax=1, ax=ax).set_title(name)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "mtgox.png", dpi=80)
