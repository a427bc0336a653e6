import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
import xarray as xr
from known_fits import KINDS, fit_of, known_fit

import contim_ppl as cp
from contim_ppl.results.archive import FORMAT_VERSION


def assert_same(loaded, fit):
    assert type(loaded) is type(fit)
    for field in dataclasses.fields(fit):
        mine, theirs = getattr(loaded, field.name), getattr(fit, field.name)
        if isinstance(theirs, xr.Dataset):
            xr.testing.assert_identical(mine, theirs)
            continue
        if field.name == "events":
            mine, theirs = mine.fields(), theirs.fields()
        assert jax.tree.structure(mine) == jax.tree.structure(theirs)
        for first, second in zip(*map(jax.tree.leaves, (mine, theirs)), strict=True):
            np.testing.assert_array_equal(first, second, strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_fit_is_whole_and_scores_the_same(kind, path):
    fit = known_fit(kind, num_draws=3)
    fit.save(path)
    loaded, test = cp.load(path), fit.events.split(0.3)[1]
    assert_same(loaded, fit)
    assert loaded.log_likelihood(test) == fit.log_likelihood(test)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "labels",
    [
        ["007", "a/b", "名\0$", "nan"],
        np.array([1, 2**63 + 5, 2**64 - 1], np.uint64),
        [-3, 0, 2**62],
    ],
)
def test_labels_of_any_kind_survive(labels, path):
    window = cp.EdgeEvents.empty(labels, 0, 10, "s")
    process = cp.EdgeProcess(window, [cp.background(name="in/out")])
    fit = fit_of(process, process.simulate(0))
    # The second site hides a derived variable in the posterior.
    variables = {"w": (("chain", "draw", "node"), np.ones((1, 1, len(labels))))}
    variables["share"] = (("chain", "draw"), [[True]])
    fit = dataclasses.replace(fit, sites=xr.Dataset(variables, {"node": window.nodes}))
    fit.save(path)
    assert_same(cp.load(path), fit)


def test_a_sampled_fit_goes_on_after_loading_and_is_stored_once(sampled, path):
    sampled.save(path)
    loaded = cp.load(path)
    assert_same(loaded, sampled)
    weights = loaded.rates.factors[0]
    assert weights.sender is weights.receiver
    assert any(np.shares_memory(weights.sender, site.data) for site in loaded.sites.values())
    options = {"components": 2, "num_warmup": 0, "num_samples": 3, "progress_bar": False}
    with pytest.warns(cp.ConvergenceWarning):
        first, second = (
            cp.gibbs(cp.models.np_hp, fit.events, resume=fit, **options)
            for fit in (loaded, sampled)
        )
    assert_same(first, second)
    first.save(path)
    assert_same(cp.load(path), first)


def test_a_new_process_gives_the_same_score(variational, path):
    variational.save(path)
    assert_same(cp.load(path), variational)
    code = (
        "import sys, contim_ppl as cp; f = cp.load(sys.argv[1]); print(f.log_likelihood(f.events))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert float(output) == variational.log_likelihood(variational.events)


@pytest.mark.arviz
def test_arviz_opens_the_file(path):
    import arviz as az

    fit = known_fit("relational", num_draws=8)
    fit.save(path)
    opened = az.from_netcdf(str(path))
    np.testing.assert_array_equal(opened.posterior["time"], fit.derived["time"])
    summary = az.summary(opened, var_names="expected_events", kind="stats")
    mean = float(fit.derived["expected_events"].mean())
    assert float(summary["mean"].iloc[0]) == pytest.approx(mean, rel=0.05)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_files_of_every_format_version_still_load(version):
    path = Path(__file__).with_name(f"format_{version}.nc")
    fit = cp.load(path)
    assert list(fit.events.nodes) == ["a", "é", "名"]
    score = json.loads(path.with_suffix(".json").read_text())
    assert fit.log_likelihood(fit.events) == pytest.approx(score, rel=1e-9)


def test_version_1_keeps_its_draws_and_gains_those_of_triggering():
    path = Path(__file__).with_name("format_1.nc")
    fit, stored = cp.load(path), xr.load_dataset(path, group="posterior", engine="h5netcdf")
    for name in [*fit.sites, "expected_events", "background_rate", "rhythm"]:
        np.testing.assert_array_equal(fit.posterior[name], stored[name])
    np.testing.assert_array_equal(fit.posterior["whole_share"][..., :-1], stored["share"])
    np.testing.assert_allclose(fit.posterior["share"].sum("term"), 1)
    assert fit.horizon > 0

    # The program fixes this kernel, with 0.1 offspring where the rhythm is one.
    clock, events = fit.rates.specs[2].clock, fit.events
    lags = np.linspace(clock.edges[0], clock.edges[1], 2001)[1::2]
    t = (events.t[:, None] + lags).ravel()
    rhythm = fit.rates.draw(0).rhythm_at(t[t < events.t_end], events.timeline).mean()
    wanted = 0.1 * -np.expm1(-2 * clock.edges[1]) * rhythm
    found = fit.posterior["sender_sent_kernel"][..., 0] * clock.edges[1]
    np.testing.assert_allclose(found, wanted, rtol=1e-2)
    assert not np.allclose(stored["sender_sent_kernel"][..., 0] * clock.edges[1], wanted, rtol=1e-2)


def test_bad_files_get_clear_errors(path):
    with pytest.raises(FileNotFoundError):
        cp.load(path)
    for write in [lambda p: p.write_text("a,b,1\n"), xr.Dataset({"x": 1}).to_netcdf]:
        write(path)
        with pytest.raises(ValueError, match="is not a fit"):
            cp.load(path)
    known_fit("labelled").save(path)
    whole = path.read_bytes()
    for size in (20, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut short or damaged"):
            cp.load(path)
    path.write_bytes(whole)
    with h5py.File(path, "r+") as file:
        file["contim_ppl/float64"][3] += 1
    with pytest.raises(ValueError, match="checksum"):
        cp.load(path)
    with h5py.File(path, "r+") as file:
        file.attrs["contim_ppl_format"] = FORMAT_VERSION + 1
    with pytest.raises(ValueError, match="Upgrade"):
        cp.load(path)


def test_a_save_needs_a_file_in_a_folder(path):
    with pytest.raises(FileNotFoundError, match="no such folder"):
        known_fit("labelled").save(path.parent / "absent" / "fit.nc")
    with pytest.raises(ValueError, match="not a file"):
        known_fit("labelled").save(path.parent)
