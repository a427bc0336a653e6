"""The manual's Python blocks run, page by page, on small simulated stand-ins for its data."""

import re
import socket
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpyro.infer import MCMC

import contim_ppl as cp

ROOT = Path(__file__).resolve().parents[1]
# A block after this comment must start JAX itself, so it is only compiled.
BLOCK = re.compile(r"(<!-- needs its own process -->\n)?^```python\n(.*?)^```", re.M | re.S)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]
NAMES = ["ann", "bob", "cat", "dan", "eve", "fay", "gus", "hal"]
SHORT_RUN = {"num_chains": 2, "num_warmup": 10, "num_samples": 12}


@pytest.fixture(scope="module")
def messages():
    window = cp.EdgeEvents.empty(NAMES, "2024-01-01", "2024-01-31")
    kernel = cp.exponential_curve(cp.clocks.log_lag(window), 24.0)
    terms = [cp.background(0.2), cp.excitation(cp.relations.REPLY, 0.4, kernel)]
    frame = cp.EdgeProcess(window, terms).simulate(0).to_frame()
    return frame.assign(time=frame["time"].dt.floor("s"))


@pytest.fixture
def stand_ins(messages, tmp_path, monkeypatch):
    """The files and data sets that pages read, short runs, and no network."""
    monkeypatch.chdir(tmp_path)
    messages.to_csv("messages.csv", index=False)
    messages.assign(side=np.resize(["bid", "ask"], len(messages))).to_csv("trades.csv", index=False)
    edits = "user_id,item_id,timestamp,state_label,features\n0,0,0.0,0,1,2\n1,0,36.0,0,3,4\n"
    Path("wikipedia.csv").write_text(edits)
    people = {"name": NAMES, "age": range(30, 38), "team": ["red", "blue"] * 4}
    pd.DataFrame(people).to_csv("people.csv", index=False)
    unix = messages.assign(time=(messages["time"] - pd.Timestamp(0)).dt.total_seconds())
    for name in cp.datasets.__all__:
        monkeypatch.setattr(
            cp.datasets, name, lambda **options: cp.EdgeEvents.from_frame(unix, unit="s", **options)
        )

    def shorten(owner, name, **limits):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **options: call(*args, **options | limits))

    shorten(cp, "vi", max_iterations=10, num_samples=40)
    shorten(cp, "gibbs", **SHORT_RUN)
    shorten(MCMC, "__init__", **SHORT_RUN | {"num_chains": 1})
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a page went online"))
    plt.switch_backend("agg")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cp.ConvergenceWarning)
        yield
    plt.close("all")


def assumed_by(page):
    """The names that a page's text takes as given."""
    events = cp.read_edges("messages.csv")
    train, test = events.split(0.7)
    if page.name == "data.md":
        timestamps = [np.array([1.0, 4.0]), np.array([2.0, 9.0])]
        return {"stream": events.sender, "time": events.time, "timestamps": timestamps}
    if page.name == "forecasting.md":
        first, second = cp.vi(cp.models.np_hp, train), cp.vi(cp.models.relational, train)
        window = {"start": train.end, "end": train.end + pd.Timedelta(days=1)}
        fits = {"fit": first, "first": first, "second": second}
        return {"cp": cp, "events": events, "test": test, **window, **fits}
    if page.name == "using-a-fit.md":
        import arviz as az

        fits = {name: cp.vi(getattr(cp.models, name), train) for name in ("np_pp", "np_hp")}
        return {"az": az, "fits": fits, "post": cp.gibbs(cp.models.relational, train)}
    return {}


@pytest.mark.slow
@pytest.mark.arviz
@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page):
    text, namespace = page.read_text("utf-8"), assumed_by(page)
    for block in BLOCK.finditer(text):
        # Blank lines in front make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, block.start(2)) + block[2]
        code = compile(source, page, "exec")
        if not block[1]:
            exec(code, namespace)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: contim_ppl\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(cp.__all__)
