import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.steps.reading import read_rows
from fedquantile.tables.rows import make_rows, table_rows

STUDY = fq.Study(outcome="time", event="status", columns=[fq.Column("age")])
DECLARED = replace(STUDY, event_observed=[2], event_censored=[0, 1])


def both_ways(tmp_path, cells, study=STUDY):
    """The rows from a frame and from its file."""
    frame = pd.DataFrame({"age": [50, 61, 72], "time": [3.0, 5, 8], study.event: cells})
    frame.to_csv(tmp_path / "site.csv", index=False)
    return lambda: table_rows(frame, study), lambda: read_rows(tmp_path / "site.csv", study)


@pytest.mark.parametrize(
    ("yes", "no"),
    [
        (1, 0),
        (1.0, 0.0),
        (True, False),
        ("Yes", "no"),
        ("Y", "N"),
        ("TRUE", "FALSE"),
        ("Dead", "Alive"),
        ("event", "censored"),
        ("1:DECEASED", "0:LIVING"),
        ("event", "no event"),
    ],
)
def test_the_usual_spellings_are_read_and_an_unknown_event_leaves_no_outcome(tmp_path, yes, no):
    for read in both_ways(tmp_path, [no, yes, None]):
        rows = read()
        assert rows.event[:2].tolist() == [False, True]
        assert rows.has_outcome.tolist() == [True, True, False]
        assert rows.take(slice(1, 2)).event.tolist() == [True]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("status", [1, 2, 1]),
        ("status", [0, 1, 2]),
        ("status", ["A", "D", "A"]),
        ("status", ["dead", "alive", "daed"]),
        ("CNSR", [0, 1, 0]),
        ("alive", ["yes", "no", "no"]),
    ],
)
def test_a_coding_that_could_be_either_way_round_is_refused(tmp_path, name, cells):
    for read in both_ways(tmp_path, cells, replace(STUDY, event=name)):
        with pytest.raises(fq.InputError, match=f"{name}.* not clear.*event_observed"):
            read()


def test_a_declared_coding_is_followed_and_allows_nothing_else(tmp_path):
    for read in both_ways(tmp_path, [1.0, 2, 0], DECLARED):
        assert read().event.tolist() == [False, True, False]
    for read in both_ways(tmp_path, [1, 2, 3], DECLARED):
        with pytest.raises(fq.InputError, match=r"'3'.*neither"):
            read()


def test_the_event_is_saved_and_is_part_of_the_fingerprint(tmp_path):
    DECLARED.save(tmp_path / "study.toml")
    assert fq.Study.load(tmp_path / "study.toml") == DECLARED
    turned = replace(DECLARED, event_observed=[1], event_censored=[0, 2])
    studies = STUDY, DECLARED, turned, replace(STUDY, event=None)
    assert len({study.fingerprint for study in studies}) == 4


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"event": "age"}, "more than once"),
        ({"event_observed": [2]}, "need each other"),
        ({"event_observed": [2], "event_censored": [2.0]}, "more than once"),
        ({"task": "classification", "classes": ["a", "b"]}, "regression"),
        ({"models": {"costs": {"formula": "cost ~ age"}}}, "every quantile model's outcome"),
    ],
)
def test_a_study_refuses_an_event_that_makes_no_sense(change, text):
    with pytest.raises(fq.InputError, match=text):
        replace(STUDY, **change)


def test_the_argument_and_the_study_must_agree_that_there_is_an_event():
    X, y = pd.DataFrame({"age": [50, 61]}), np.array([3.0, 5])
    assert make_rows(X, y, study=STUDY, event=[1, 0]).event.tolist() == [True, False]
    with pytest.raises(fq.InputError, match="event is the column 'status'"):
        make_rows(X, y, study=STUDY)
    with pytest.raises(fq.InputError, match="names no event"):
        make_rows(X, y, study=replace(STUDY, event=None), event=[1, 0])
