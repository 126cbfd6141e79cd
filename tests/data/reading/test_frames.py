import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedquantile import Column, InputError, Study
from fedquantile.notes import recorded
from fedquantile.tables.rows import table_rows
from fedquantile.tables.typing import typed_frame


@pytest.fixture
def column(read):
    """Type these cells as the column x, beside a column that has `beside` in every row."""

    def column(cells, levels=(), beside="1", separator=";", **options):
        text = f"x{separator}y\n" + "".join(f'"{c}"{separator}"{beside}"\n' for c in cells)
        wanted = Column("x", "categorical" if levels else "numeric", levels)
        series = typed_frame(read(text, expect=["x"], **options), [wanted])["x"]
        return series.astype(object).where(series.notna(), None).tolist()

    return column


@pytest.mark.parametrize(
    ("cells", "settings", "values"),
    [
        (["1.234", "0.5"], {}, [1.234, 0.5]),
        (["1,234", "0,5"], {}, [1.234, 0.5]),
        (["0,234", "1,234"], {}, [0.234, 1.234]),
        (["1,234", "1,000,000"], {}, [1234, 1e6]),
        (["1.234", "2.000,5"], {}, [1234, 2000.5]),
        (["1.234", "987"], {"beside": "2.5"}, [1.234, 987]),
        (["1.234", "5.678"], {"separator": ","}, [1.234, 5.678]),
        (["1.234", "987"], {"decimal": ","}, [1234, 987]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["12,34,567.5", "1'234.5", "１２", "1e3", " +5 "], {}, [1234567.5, 1234.5, 12, 1e3, 5]),
        (["1,5E+03", "n.a.", "?", "NULL", "None", "-"], {}, [1500, *[None] * 5]),
        (["Yes", "n", "TRUE", "0", ""], {}, [1, 0, 1, 0, None]),
    ],
)
def test_numbers(column, cells, settings, values):
    assert column(cells, **settings) == values


@pytest.mark.parametrize(
    ("cells", "beside", "separator", "values"),
    [
        (["1.234", "987"], "2,5", ";", [1234, 987]),
        (["1,234", "25,000"], "2.5", ",", [1234, 25000]),
        (["1,234", "7"], "2,5", ";", [1.234, 7]),
    ],
)
def test_a_reading_that_rests_on_other_columns_is_remarked(
    column, cells, beside, separator, values
):
    with recorded() as notes:
        assert column(cells, beside=beside, separator=separator) == values
    assert [(f"read as {values[0]} because" in n.text, n.warning) for n in notes] == [(True, None)]


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        (["5", "1.234"], {}, r"line 3.*'1.234'.*decimal='\.' to read it as 1.234.* as 1234"),
        (["1,234", "5"], {"separator": ","}, "ambiguous"),
        (["1.234", "987"], {"separator": ","}, "ambiguous"),
        (["1.234", "1.345"], {"beside": "31.01.2024"}, "ambiguous"),
        (["1.5", "2.25", "1.75", "1,234"], {}, "line 5.*ambiguous"),
        (["1.234", "1.345", "1,5"], {"beside": "2.5"}, "ambiguous"),
        (["80,395"] * 10 + ["987"], {"beside": "2,5"}, "ambiguous"),
        (["1.234", "2.071", "7"], {"beside": "2,5"}, "ambiguous"),
        (["1,234", "2,071"], {"beside": "2.5"}, "ambiguous"),
        (["1.5", "2.5", "3,5"], {}, "line 4.*another decimal mark"),
        (["1.5"], {"decimal": ","}, "another decimal mark"),
        (["1", "2", "high", "low"], {}, r"line 4: column 'x' has 'high'.*2 cells.*Correct"),
        (["1", "1_000"], {}, "not a number"),
        (["1", "inf"], {}, "not a number"),
        (["1", "5²"], {}, "not a number"),
        (["1", "1 2"], {}, "not a number"),
        (["1", "#DIV/0!"], {}, "not a number"),
        (["F", "F"], {}, "not a number"),
        (["1", "<5"], {}, "number alone"),
        (["12%"], {}, "number alone"),
        (["(5.5)"], {}, "minus sign"),
        (["2024-01-31"], {}, "dates"),
        (["kg", "70"], {}, "holds units"),
        (["$5", "6 €"], {}, "several currencies"),
    ],
)
def test_doubtful_numbers_are_refused(column, cells, settings, message):
    with pytest.raises(InputError, match=message):
        column(cells, **settings)


@pytest.mark.parametrize(
    ("cells", "levels", "beside", "values"),
    [
        (["NA", "eu", "", "N/A"], ("EU", "NA"), "NA", ["NA", "EU", None, None]),
        (["none", "Mild", "NA"], ("None", "mild"), "1", ["None", "mild", None]),
        (["None", "mild"], ("mild", "severe"), "1", ["None", "mild"]),
        (["Y", "false", "1"], ("no", "yes"), "1", ["yes", "no", "yes"]),
        (["yes", "No"], ("0", "1"), "1", ["1", "0"]),
        (["1.0", "02", "2,50"], ("1", "2", "2.5"), "1", ["1", "2", "2.5"]),
        (["Aa", "aa"], ("AA", "Aa", "aa"), "1", ["Aa", "aa"]),
        (["ａ\u200b", "other"], ("a", "b"), "1", ["a", "other"]),
        (["+", "-"], ("+", "++"), "1", ["+", "-"]),
    ],
)
def test_levels(column, cells, levels, beside, values):
    assert column(cells, levels, beside) == values


def test_none_is_missing_where_the_file_writes_it_among_numbers(read):
    raw = read("pain,age\nNone,30\nmild,None\n")
    frame = typed_frame(raw, [Column("pain", "categorical", ("mild", "severe"))])
    assert frame["pain"].isna().tolist() == [True, False]


def test_absent_columns_are_left_out_and_ids_stay_as_typed(read):
    study = Study(outcome="y", columns=[Column("Age"), Column("height")], id="id")
    rows = table_rows(read("ID,age,y,Guess\n01,30,7,1.5\n1,40,8,2.5\n"), study, "guess")
    assert rows.table.names == ("Age",) and rows.ids.tolist() == ["01", "1"]
    np.testing.assert_array_equal(rows.predicted.values, [1.5, 2.5])


@given(
    st.lists(
        st.from_regex(r"-?[0-9]{1,25}(\.[0-9]{1,25})?(e-?[0-9]{1,2})?|NA|", fullmatch=True),
        max_size=6,
    )
)
def test_every_number_is_the_nearest_float(column, cells):
    expected = [None if cell in ("", "NA") else float(cell) for cell in cells]
    assert column(["0.5", *cells]) == [0.5, *expected]
