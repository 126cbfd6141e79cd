import numpy as np
import pandas as pd
import polars as pl
import pytest

import fedquantile as fq
from fedquantile.study.names import match_levels
from fedquantile.tables.arguments import as_outcome, rows_by_site
from fedquantile.tables.design import Design, union_columns
from fedquantile.tables.typing import as_table

CELLS = {
    "age": [30, None, 50],
    "smoker": ["yes", "no", None],
    "insured": [True, None, False],
    "unknown": [None, None, None],
}
NAN = np.nan


@pytest.mark.parametrize(
    "frame",
    [pd.DataFrame(CELLS), pd.DataFrame(CELLS).convert_dtypes(), pl.DataFrame(CELLS)],
    ids=["pandas", "nullable", "polars"],
)
def test_every_kind_of_frame_gives_one_design(frame):
    table = as_table(frame)
    assert Design(table.columns, reference=True).terms == ("age", "smoker[yes]", "insured")
    expected = [[30, 1, 1], [NAN, 0, NAN], [50, NAN, 0]]
    np.testing.assert_array_equal(Design(table.columns, reference=True).encode(table), expected)


def test_columns_match_in_any_order_case_and_spacing():
    fitted = (fq.Column("body mass"), fq.Column("stage", "categorical", ("1", "2")))
    frame = pd.DataFrame({"STAGE": [2.0, NAN, 7.0], "other": [{}, {}, {}], " Body_Mass": [1, 2, 3]})
    design = Design(fitted, reference=True).encode(as_table(frame, like=fitted))
    np.testing.assert_array_equal(design, [[1, 1], [2, NAN], [3, NAN]])


def test_spellings_of_yes_and_no_match_but_other_letters_do_not():
    assert match_levels(["Y", "FALSE", "1", "maybe"], ["no", "yes"]) == [1, 0, 1, -1]
    assert match_levels(["F", "M"], ["0", "1"]) == [-1, -1]
    assert match_levels(["a", "A", "b"], ["A", "a", "B"]) == [1, 0, 2]


def test_a_stray_word_does_not_make_categories():
    frame = pd.DataFrame({"age": [*map(str, range(40)), "forty"]})
    with pytest.raises(fq.InputError, match=r"row 40: column 'age' has 'forty'"):
        as_table(frame)


@pytest.mark.parametrize(
    ("X", "cause"),
    [
        (pd.DataFrame({"a": [1.0, np.inf]}), "column 'a' has 'inf'"),
        (pd.DataFrame({"Age": [1], "age ": [2]}), "Rename"),
        (np.ones(3), "reshape"),
        (pl.LazyFrame({"a": [1]}), "collect"),
    ],
)
def test_unusable_input_is_explained(X, cause):
    with pytest.raises(fq.InputError, match=cause):
        as_table(X)


def test_the_union_sorts_levels_and_refuses_two_types():
    north, south = (fq.Column("c", "categorical", lv) for lv in (("10", "9"), ("2",)))
    assert union_columns({"n": [north], "s": [south]})[0].levels == ("2", "9", "10")
    with pytest.raises(fq.InputError, match="categorical at site 'n' but numeric at site 's'"):
        union_columns({"n": [north], "s": [fq.Column("C")]})


def test_vectors_go_by_position_and_must_be_whole():
    assert as_outcome(pd.Series([1, 2], index=[5, 0]), 2).tolist() == [1, 2]
    with pytest.raises(fq.InputError, match="2 values, but X has 3"):
        as_outcome([1, 2], 3)
    assert {k: v.tolist() for k, v in rows_by_site(["b", "a", "b"], 3).items()} == {
        "a": [1],
        "b": [0, 2],
    }
    with pytest.raises(fq.InputError, match="missing in 1 rows"):
        rows_by_site(["a", None], 2)
