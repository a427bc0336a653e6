import gzip
import warnings
from pathlib import Path

import pooch
import pytest

import contim_ppl as cp

pytestmark = pytest.mark.filterwarnings("ignore::contim_ppl.DataWarning")


@pytest.fixture
def public_data(data_folder, monkeypatch):
    monkeypatch.setenv("CONTIM_PPL_DATA", str(data_folder))
    return data_folder


def rows_read(events):
    return len(events) + events.num_self_loops + events.num_dropped


def test_the_named_folder_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("CONTIM_PPL_DATA", str(tmp_path))
    (tmp_path / "CollegeMsg.txt.gz").write_bytes(gzip.compress(b"2 1 100\n1 3 160\n"))
    events = cp.datasets.college(directed=False)
    assert (events.sender.tolist(), events.unit) == ([1, 1], "s")
    with pytest.raises(FileNotFoundError, match=r"CONTIM_PPL_DATA.*sx-mathoverflow"):
        cp.datasets.overflow()


def test_a_download_with_a_wrong_hash_is_named_and_not_kept(tmp_path, monkeypatch):
    def download(url, output_file, *_, **__):
        Path(output_file).write_text("<html>Sign in to the network</html>")

    monkeypatch.delenv("CONTIM_PPL_DATA", raising=False)
    monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path)
    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", staticmethod(download))
    with pytest.raises(OSError, match=r"CollegeMsg.*not the expected file.*CONTIM_PPL_DATA"):
        cp.datasets.college()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "rows", "nodes"),
    [
        ("college", 59_835, 1_899),
        ("email", 332_334, 986),
        ("overflow", 506_550, 24_818),
        ("ubuntu", 280_102, 137_517),
    ],
)
def test_snap_networks(public_data, name, rows, nodes):
    events = getattr(cp.datasets, name)()
    assert (rows_read(events), events.num_nodes, events.resolution) == (rows, nodes, 1)


def test_college_split(public_data):
    assert len(cp.datasets.college().split(0.7)[0]) == 41_884


def test_email_declares_the_gap_that_the_reader_warns_of(public_data):
    with warnings.catch_warnings(action="error"):
        ((low, high),) = cp.datasets.email().t_gaps
    assert round((high - low) / 86_400) == 272
    with pytest.warns(cp.DataWarning, match=rf"gaps=\[\({low:.0f}, {high:.0f}\)\]"):
        cp.read_edges(public_data / "email-Eu-core-temporal.txt.gz")


@pytest.mark.parametrize(
    ("name", "options", "rows", "resolution"),
    [
        ("copenhagen_sms.csv", {}, 24_333, 1),
        ("baboons_obs_data.txt.gz", {"drop_missing": True}, 5_377, 1 / 1_440),
        ("workplace_InVS_tij.dat.zip", {"time": 0, "directed": False}, 9_827, 20),
        ("wiki_hm_events_snippet.csv", {"sender": "user", "receiver": "article"}, 1_000, 1_000),
        ("soc-sign-bitcoinotc.csv.gz", {"sender": 0, "receiver": 1, "time": 3}, 35_592, None),
        ("wikipedia_edits.txt.gz", {"bipartite": ("user", "page")}, 157_474, 1),
        ("splits/MID.csv", {}, 5_117, None),
        ("splits/train_enron.csv", {}, 3_000, None),
        ("splits/test_reality.csv", {}, 661, None),
    ],
)
def test_other_public_files(public_data, name, options, rows, resolution):
    events = cp.read_edges(public_data / name, **options)
    assert rows_read(events) == rows
    assert resolution is None or events.resolution == pytest.approx(resolution)


def test_time_first_is_not_taken_for_a_sender(public_data):
    with pytest.raises(ValueError, match="unlike times"):
        cp.read_edges(public_data / "workplace_InVS_tij.dat.zip")


def test_trades_are_two_streams(public_data):
    streams = cp.read_streams(public_data / "mtgox_all_trades.csv", stream="d.type_str")
    assert (len(streams), streams.streams.tolist()) == (5_000, ["ask", "bid"])
