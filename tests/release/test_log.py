import hashlib
import json

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.data.rows import make_rows
from fedquantile.release.door import Door
from fedquantile.release.log import default_path

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"a": RNG.normal(size=400), "b": ["p", "q"] * 200, "y": RNG.normal(size=400)})
FIRST = ROWS[:200]
CONTENT = b'{"format": "fedquantile.summary", "format_version": 1}'


def release(frame):
    door = Door(make_rows(frame.drop(columns="y"), frame["y"]), site="n", policy="default")
    door.keep_log(default_path())
    door.record(CONTENT, "n.json")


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


def test_a_cut_off_line_does_not_hide_later_releases():
    default_path().write_text('{"time":')
    with pytest.warns(fq.DisclosureWarning, match="damaged"):
        release(FIRST)
    with pytest.warns(fq.DisclosureWarning) as caught:
        release(ROWS[:201])
    assert "nearly identical" in str(caught[-1].message)
