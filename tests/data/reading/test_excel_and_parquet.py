import datetime
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fedquantile import Column, InputError
from fedquantile.errors import MissingExtraError
from fedquantile.tables.numbers import column_numbers
from fedquantile.tables.readers.cells import ReadOptions
from fedquantile.tables.readers.files import read_table
from fedquantile.tables.typing import typed_frame

FRAME = pd.DataFrame(
    {
        "id": ["001", "002", "003"],
        "dose": [1.234, 987.0, np.nan],
        "tiny": [1e-9, 0.1, 123456.789],
        "smoker": [True, False, True],
        "region": pd.Categorical(["NA", None, "EU"]),
    },
    index=[7, 3, 5],
)
COLUMNS = [
    Column("dose"),
    Column("tiny"),
    Column("smoker", "categorical", ("no", "yes")),
    Column("region", "categorical", ("EU", "NA")),
]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.fixture(params=["excel", "parquet"])
def saved(request, tmp_path):
    path = tmp_path / ("table.xlsx" if request.param == "excel" else "table.parquet")
    if request.param == "excel":
        FRAME.to_excel(path, index=False, startrow=2, startcol=1)
    else:
        FRAME.to_parquet(path)
    return path


@pytest.mark.parametrize("decimal", [None, ","])
def test_stored_numbers_are_never_ambiguous(saved, decimal):
    raw = read_table(saved, expect=["dose"], options=ReadOptions(decimal=decimal))
    frame = typed_frame(raw, [*COLUMNS, Column("id", "categorical", ("?",))])
    np.testing.assert_array_equal(frame[["dose", "tiny"]], FRAME[["dose", "tiny"]])
    assert frame["smoker"].tolist() == ["yes", "no", "yes"]
    assert frame["region"].cat.codes.tolist() == [1, -1, 0]
    assert frame["id"].tolist() == ["001", "002", "003"]


def test_a_missing_reader_names_its_extra(saved, monkeypatch):
    for module in ("openpyxl", "pyarrow"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=r"'(excel|parquet)' extra"):
        read_table(saved)


def test_a_cut_off_file_is_refused(saved):
    saved.write_bytes(saved.read_bytes()[:-200])
    with pytest.raises(InputError, match="damaged"):
        read_table(saved)


def test_the_sheet_is_the_one_with_the_columns_or_must_be_named(tmp_path):
    path, table = tmp_path / "book.xlsx", [["age", "cost"], [30, 1], [40, 2]]
    notes = [["column", "meaning"], ["cost", "in euros"], ["age", "in years"]]
    workbook(path, notes=notes, empty=[], data=table)
    assert list(read_table(path, expect=["cost"]).columns[0]) == ["30", "40"]
    workbook(path, first=table, second=[*table, [50, 3]])
    with pytest.raises(InputError, match=r"'first', 'second'.*sheet="):
        read_table(path, expect=["cost"])
    assert read_table(path, options=ReadOptions(sheet="Second")).n_rows == 3
    with pytest.raises(InputError, match="no sheet 'third'"):
        read_table(path, options=ReadOptions(sheet="third"))


def test_cells_read_as_excel_shows_them(tmp_path):
    path = tmp_path / "book.xlsx"
    book = workbook(path, data=[["id", "visit"], [7, datetime.datetime(2024, 1, 31)]])
    book["data"]["A2"].number_format = "0000"
    book.save(path)
    assert [cells[0] for cells in read_table(path).columns] == ["0007", "2024-01-31"]


def test_a_formula_with_no_stored_result_is_not_taken_for_missing(tmp_path):
    workbook(tmp_path / "book.xlsx", data=[["title"], [], ["age", "cost"], [1, 2], [3, "=A5*2"]])
    with pytest.raises(InputError, match=r"line 5: column 'cost' has '=A5\*2'"):
        typed_frame(read_table(tmp_path / "book.xlsx", expect=["cost"]), [Column("cost")])


def test_stored_numbers_are_taken_as_they_are(tmp_path):
    doubles = [1.234, 987.0, 0.1 + 0.2, np.nan, -1e-300]
    singles = [0.1, 72.3, 1.234, np.nan, 1e12]
    frame = pd.DataFrame({"double": doubles, "single": np.array(singles, np.float32)})
    frame.assign(code=2**60 + np.arange(5)).to_parquet(tmp_path / "t.parquet")
    raw = read_table(tmp_path / "t.parquet")
    np.testing.assert_array_equal(column_numbers(raw, 0), doubles)
    np.testing.assert_array_equal(column_numbers(raw, 1), singles)
    assert list(raw.columns[2]) == [str(2**60 + j) for j in range(5)]
