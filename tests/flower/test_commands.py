"""A study by the three commands alone: a SuperLink, nginx and three SuperNodes on 127.0.0.1."""

import hashlib
import re
from contextlib import ExitStack, closing
from importlib import metadata
from types import SimpleNamespace

import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.flower.processes import free_port
from tests.flower.commands import Command, site_command
from tests.flower.consortium import SMALL, at_home, by_files, command, logged, write_tables
from tests.flower.watching import processes_naming, until

SITES = ("north", "south", SMALL)
CARDS = [f"{site}/card.json" for site in SITES]
COORDINATE = ["live", "coordinate", "study.toml", *CARDS, "--keys", "hub", "-o", "out"]


def set_up(folder):
    write_tables(folder)
    assert command(folder, "live", "setup", "hub", "--port", free_port()) == 0
    for site in SITES:
        joining = "--site", site, "--invitation", "hub/invitation.json"
        with at_home(folder, site):
            assert command(folder, "live", "setup", site, *joining) == 0
    return folder


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """With default settings. The small site is started without the code, and asks for it."""
    folder = set_up(tmp_path_factory.mktemp("study"))
    with ExitStack() as stack:
        hub = stack.enter_context(closing(Command(folder, "hub", *COORDINATE)))
        sites = {SMALL: stack.enter_context(closing(site_command(folder, SMALL)))}

        def wait_for(pattern, speaker):
            def found():
                for one in (hub, *sites.values()):
                    assert one.running, one.output
                return re.search(pattern, " ".join(speaker.output.split()))

            return until(found)

        code = wait_for(r"--roster (\S{29})", hub)[1]
        for site in SITES[:2]:
            sites[site] = stack.enter_context(closing(site_command(folder, site, "--roster", code)))
        wait_for("too small to answer until it is given that code", sites[SMALL])
        during = processes_naming(folder)
        (folder / SMALL / "roster.txt").write_text(code)
        for one in (*sites.values(), hub):
            assert one.status() == 0, one.output
    return SimpleNamespace(folder=folder, hub=hub, sites=sites, during=during)


def test_the_results_equal_the_file_workflows_byte_for_byte(study, tmp_path):
    by_files(tmp_path, SITES)
    summaries = [f"in/{site}.json" for site in SITES]
    same = {"out/model.json": "model.json", "out/coefficients.csv": "coefficients.csv"}
    for number, site in enumerate(SITES, 1):
        own, predictor = ["study.toml", f"{site}.csv", "--site", site], f"{site}.predictor.json"
        with at_home(tmp_path, site):
            assert command(tmp_path, "personalize", *own, *summaries, "-o", predictor) == 0
        same |= {predictor: predictor, f"out/summaries/{number}-{site}.json": f"in/{site}.json"}
    for live, by_hand in same.items():
        assert (study.folder / live).read_bytes() == (tmp_path / by_hand).read_bytes(), live
    assert fq.load(study.folder / "out/model.json").n_rows_ == 309


def test_each_site_logged_the_files_that_the_coordinator_has(study):
    out = study.folder / "out"
    for number, site in enumerate(SITES, 1):
        received = [out / f"summaries/{number}-{site}.json", *sorted(out.glob(f"answers/*{site}*"))]
        hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in received]
        entries = logged(study.folder / f"{site}.home" / "releases.jsonl")
        assert [entry["sha256"] for entry in entries] == hashes
        assert len(hashes) >= 3


def test_progress_and_the_result_say_who_took_part(study):
    assert "Summaries: 3 of 3 sites answered." in study.hub.output
    assert "Released: summary" in study.sites["north"].output
    assert "'live coordinate' prints the code" in " ".join(study.sites[SMALL].output.split())
    participation = pd.read_csv(study.folder / "out" / "participation.csv")
    assert participation.groupby("site")["took_part"].all().to_dict() == dict.fromkeys(SITES, True)


def test_real_servers_ran_on_loopback_and_no_process_is_left(study):
    servers = [line for line in study.during.values() if "guard.py" not in line]
    flower = [line for line in servers if "import flower_super" in line]
    assert sum("flower_superlink" in line for line in flower) == 1
    assert sum("flower_supernode" in line for line in flower) == 3
    assert all("--host 127.0.0.1 " in line for line in flower)
    assert any("nginx: worker" in line for line in servers)
    assert "listen 127.0.0.1:" in (study.folder / "hub/flower/nginx.conf").read_text()
    assert not processes_naming(study.folder)


def test_a_study_that_fails_exits_with_status_1_and_leaves_nothing(tmp_path):
    with closing(Command(set_up(tmp_path), "hub", *COORDINATE, "--wait", 0)) as hub:
        assert hub.status() == 1
    last = hub.output.splitlines()[-1]
    assert last.startswith(
        "error: Connection: 0 site(s) remain, below the quorum of 3 ('north' did"
    )
    assert not (tmp_path / "out").exists()
    assert not processes_naming(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([*COORDINATE, "--quorum", 4], "between 1 and the 3 sites"),
        ([*COORDINATE, "--rounds", 5, "--method", "one-shot"], "--rounds needs"),
        ([*COORDINATE, "--neural-rounds", 5], "needs --neural"),
        ([*COORDINATE, "hub/invitation.json"], "where a 'site-card' is needed"),
        (["live", "setup", "new", "--site", "east"], "--site and --invitation"),
    ],
)
def test_bad_arguments_are_refused_in_one_line(tmp_path, capsys, arguments, text):
    assert command(set_up(tmp_path), *arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert text in line


@pytest.mark.parametrize("arguments", [["live", "setup", "hub"], COORDINATE])
def test_without_flower_the_extra_is_named(tmp_path, capsys, monkeypatch, arguments):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    assert command(tmp_path, *arguments) == 1
    assert "needs the 'flower' extra" in capsys.readouterr().err
