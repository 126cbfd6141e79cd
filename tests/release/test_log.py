import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.disclosure.log import default_path
from fedquantile.disclosure.site import Site
from fedquantile.notes import recorded
from fedquantile.tables.rows import make_rows
from fedquantile.tables.typing import as_table

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"a": RNG.normal(size=400), "b": ["p", "q"] * 200, "y": RNG.normal(size=400)})
FIRST = ROWS[:200]
CONTENT = b'{"format": "fedquantile.summary", "format_version": 1}'


def log_of(frame, site="n", outcome="y", most=2):
    X = frame.drop(columns=outcome)
    study = fq.Study(outcome=outcome, columns=as_table(X).columns)
    return Site(
        make_rows(X, frame[outcome], study=study), site=site, policy=fq.Policy(max_releases=most)
    ).log


def release(frame, **more):
    content = (
        CONTENT[:-1]
        + b', "body": "%s"}'
        % hashlib.sha256(frame.sort_index().to_csv().encode()).hexdigest().encode()
    )
    log_of(frame, **more).record(content, "n.json", kind="summary")


def test_a_file_that_cannot_be_written_is_not_logged(tmp_path):
    log = log_of(FIRST)
    with pytest.raises(fq.InputError, match=r"Cannot write .*nowhere"):
        log.write(CONTENT, tmp_path / "nowhere" / "n.json")
    assert default_path().read_bytes() == b""
    log_of(ROWS[:201]).write(CONTENT, tmp_path / "n.json")
    assert (tmp_path / "n.json").read_bytes() == CONTENT


def test_a_file_that_cannot_be_logged_is_not_written(tmp_path):
    log = log_of(FIRST)
    default_path().mkdir()
    with pytest.raises(fq.InputError, match="release log"):
        log.write(CONTENT, tmp_path / "n.json")
    assert not (tmp_path / "n.json").exists()


@pytest.mark.parametrize("when", ["fsync", "replace"])
def test_an_interrupt_leaves_neither_the_file_nor_its_entry(tmp_path, monkeypatch, when):
    release(FIRST)
    before, real = default_path().read_bytes(), getattr(os, when)

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt  # which the commands make of SIGTERM too

    monkeypatch.setattr(os, when, interrupted)
    with pytest.raises(KeyboardInterrupt):
        log_of(FIRST).write(CONTENT, tmp_path / "n.json")
    assert default_path().read_bytes() == before and not (tmp_path / "n.json").exists()


def test_an_append_that_fails_leaves_no_half_line():
    resource = pytest.importorskip("resource")
    release(FIRST)
    before, limits = default_path().read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 100, limits[1]))
    try:
        with pytest.raises(fq.InputError, match="Cannot write the release log"):
            release(FIRST)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert default_path().read_bytes() == before


def test_the_cap_is_on_mostly_the_same_people_under_any_name_or_study():
    release(FIRST)
    release(ROWS[1:200], site="renamed")
    for frame in (ROWS[:205], FIRST.assign(y=-FIRST.y), FIRST.drop(columns="b")):
        with pytest.raises(fq.PolicyError, match=r"2 different releases .*max_releases"):
            release(frame)
    release(FIRST[::-1])  # the same release again
    release(ROWS[200:])  # other people
    release(ROWS[:205], most=3)
    entries = [json.loads(line) for line in default_path().read_text().splitlines()]
    assert [entry["rows"] for entry in entries] == [200, 199, 200, 200, 205]


def test_saving_a_summary_from_python_is_logged_and_copying_it_is_not(tmp_path):
    summary = fq.FederatedQuantileRegressor().summarize(FIRST[["a"]], FIRST.y, site="n")
    assert not default_path().exists()
    summary.save(tmp_path / "n.json")
    fq.load(tmp_path / "n.json").save(tmp_path / "copy.json")
    (entry,) = map(json.loads, default_path().read_text().splitlines())
    assert entry["sha256"] == hashlib.sha256((tmp_path / "n.json").read_bytes()).hexdigest()


@pytest.mark.parametrize("line", ['{"time":', "[" * 100_000], ids=["cut", "deep"])
def test_a_damaged_line_does_not_hide_later_releases(line):
    default_path().write_text(line)
    with recorded() as notes:
        release(FIRST, most=1)
        with pytest.raises(fq.PolicyError, match="max_releases"):
            release(ROWS[:201], most=1)
    assert "damaged" in notes[0].text


def test_unrelated_tables_that_share_only_sex_do_not_count_against_each_other():
    rng = np.random.default_rng(1)
    for school in range(40):
        n = int(rng.integers(55, 65))
        columns = {"sex": rng.choice(["f", "m"], n), f"mark {school}": rng.normal(size=n)}
        release(pd.DataFrame(columns), outcome=f"mark {school}", most=1)
    assert len(default_path().read_text().splitlines()) == 40


def test_of_two_releases_at_once_one_is_refused():
    together = Barrier(2)

    def run(rows):
        log = log_of(ROWS[:rows], most=1)
        together.wait()
        with suppress(fq.PolicyError):
            return log.record(CONTENT + b" " * rows, "n.json") is None

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(run, [200, 201])) == {True, None}


def test_a_small_table_is_known_with_other_columns():
    release(ROWS[:10], most=1)
    with pytest.raises(fq.PolicyError, match="max_releases"):
        release(ROWS[:10].drop(columns="a"), most=1)
