import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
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


def logging_door(frame, site="n", outcome="y", groups=None, **more):
    X = frame.drop(columns=outcome)
    study = fq.Study(outcome=outcome, columns=as_table(X).columns, **more)
    rows = make_rows(X, frame[outcome], study=study, task=study.task, groups=groups)
    door = Site(rows, site=site, policy="default")
    door.keep_log(default_path())
    return door


def release(frame, **more):
    logging_door(frame, **more).record(CONTENT, "n.json")


@pytest.mark.parametrize(
    "second",
    [
        ROWS[:201],
        ROWS[2:200],
        ROWS[1:200].drop(columns="a"),
        FIRST.assign(a=FIRST.a.mask(FIRST.index == 7, 9)),
    ],
    ids=["one more", "two fewer", "one fewer and other columns", "one cell edited"],
)
def test_a_near_identical_release_is_warned_of(second):
    release(FIRST)
    with pytest.warns(fq.DisclosureWarning, match="nearly identical"):
        release(second)


def test_the_same_rows_or_quite_other_rows_are_recorded_quietly():
    for frame in (FIRST, FIRST[::-1], ROWS[:230], ROWS[200:]):
        release(frame)
    entries = [json.loads(line) for line in default_path().read_text().splitlines()]
    assert [entry["rows"] for entry in entries] == [200, 200, 230, 200]
    assert entries[0]["sha256"] == hashlib.sha256(CONTENT).hexdigest()


@pytest.mark.parametrize(
    "line", ['{"time":', "[" * 100_000, '{"x":' + "[" * 100_000], ids=["cut", "deep", "deep inside"]
)
def test_a_damaged_line_does_not_hide_later_releases(line):
    default_path().write_text(line)
    with pytest.warns(fq.DisclosureWarning, match="damaged"):
        release(FIRST)
    with pytest.warns(fq.DisclosureWarning) as caught:
        release(ROWS[:201])
    assert "nearly identical" in str(caught[-1].message)


def test_unrelated_tables_that_share_only_sex_are_not_warned_of():
    rng = np.random.default_rng(1)
    for school in range(40):
        n = int(rng.integers(55, 65))
        columns = {"sex": rng.choice(["f", "m"], n), f"mark {school}": rng.normal(size=n)}
        release(pd.DataFrame(columns), outcome=f"mark {school}")
    assert len(default_path().read_text().splitlines()) == 40


@pytest.mark.parametrize("site", ["n", "renamed"])
def test_tables_of_yes_and_no_alone_are_still_compared(site):
    table = pd.DataFrame(RNG.integers(0, 2, (201, 4)), columns=[*"abcy"])
    classes = {"task": "classification", "classes": ("0", "1")}
    release(table[:200], **classes)
    with pytest.warns(fq.DisclosureWarning, match="about 1 row"):
        release(table, site=site, **classes)


def test_another_outcome_on_nearly_the_same_patients_gets_advice_that_works():
    other = FIRST.assign(y=RNG.normal(size=200)).rename(columns={"y": "z"})
    release(FIRST)
    release(other, outcome="z")
    with pytest.warns(fq.DisclosureWarning, match="both from exactly the same rows"):
        release(other[3:], outcome="z")


def test_the_same_rows_with_one_cell_imputed_otherwise_are_warned_of():
    frame = FIRST.assign(c=RNG.normal(size=200), d=FIRST.a**2)
    frame.loc[:40, "d"] = frame.loc[77, "a"] = np.nan
    with recorded() as notes:
        release(frame.drop(columns="c"))
        release(frame.drop(columns="c"))
        assert "DisclosureWarning" not in {note.warning for note in notes}
        release(frame.drop(columns="y"), outcome="c")
    assert "about 1 cell(s) of a column were imputed otherwise" in notes[-1].text


def test_one_more_person_is_near_however_many_rows_they_have():
    people = np.minimum(np.arange(230) // 2, 100)
    release(FIRST, groups=people[:200])
    with pytest.warns(fq.DisclosureWarning, match="about 1 person"):
        release(ROWS[:230], groups=people)


def test_of_two_releases_at_once_one_warns(tmp_path):
    together = Barrier(2)

    def run(rows):
        with recorded() as notes:
            door = logging_door(ROWS[:rows])
            together.wait()
            door.write(CONTENT, tmp_path / f"{rows}.json")
        return sum("nearly identical" in note.text for note in notes)

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(run, [200, 201])) == [0, 1]


def test_a_file_that_cannot_be_written_is_not_logged(tmp_path):
    door = logging_door(FIRST)
    with pytest.raises(fq.InputError, match=r"Cannot write .*nowhere"):
        door.write(CONTENT, tmp_path / "nowhere" / "n.json")
    assert default_path().read_bytes() == b""
    logging_door(ROWS[:201]).write(CONTENT, tmp_path / "n.json")
    assert (tmp_path / "n.json").read_bytes() == CONTENT


def test_a_file_that_cannot_be_logged_is_not_written(tmp_path):
    door = logging_door(FIRST)
    default_path().mkdir()
    with pytest.raises(fq.InputError, match="release log"):
        door.write(CONTENT, tmp_path / "n.json")
    assert not (tmp_path / "n.json").exists()


def test_a_cap_counts_a_sites_different_releases_for_one_study(tmp_path):
    for content in (CONTENT, CONTENT, CONTENT + b" "):
        logging_door(FIRST).write(content, tmp_path / "n.json", count=2, most=4)
    assert logging_door(FIRST).logged("summary") == 4
    assert logging_door(FIRST, site="s").logged("summary") == 0
    assert logging_door(FIRST.drop(columns="a")).logged("summary") == 0
    with pytest.raises(fq.PolicyError, match="4 of the 4"):
        logging_door(FIRST).write(CONTENT + b"  ", tmp_path / "more.json", most=4)
    assert not (tmp_path / "more.json").exists()


@pytest.mark.parametrize("when", ["fsync", "replace"])
def test_an_interrupt_leaves_neither_the_file_nor_its_entry(tmp_path, monkeypatch, when):
    release(FIRST)
    before, real = default_path().read_bytes(), getattr(os, when)

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt  # which the commands make of SIGTERM too

    monkeypatch.setattr(os, when, interrupted)
    with pytest.raises(KeyboardInterrupt):
        logging_door(FIRST).write(CONTENT, tmp_path / "n.json")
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
