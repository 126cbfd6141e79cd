import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedquantile import InputError
from fedquantile.tables.readers.cells import Cells, RawTable, ReadOptions
from fedquantile.tables.writing import as_text, write_frame, write_table


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_cells_stay_as_typed_and_in_order(read, tmp_path):
    raw = read('Title\nID;dose ;note\n007;1,50;"a;\nb"\n\n003;-2,0; Köln\n'.encode("cp1252"))
    write_table(tmp_path / "out.csv", raw, {"lower": [-np.inf, 0.1 + 0.2], "set": ['["a"]', "[]"]})
    assert rows_of(tmp_path / "out.csv") == [
        ["ID", "dose ", "note", "lower", "set"],
        ["007", "1,50", "a;\nb", "-inf", '["a"]'],
        ["003", "-2,0", " Köln", "0.30000000000000004", "[]"],
    ]
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\t=A1", "-1e3*A1"])
def test_formulas_stay_text_wherever_they_come_from(read, tmp_path, text):
    raw = read(f'x,"{text}"\n1,"{text}"\n', separator=",")
    write_table(tmp_path / "out.csv", raw, {"prediction": [text]})
    header, row = rows_of(tmp_path / "out.csv")
    assert header[1] == row[1] == row[2] == "'" + text


@pytest.mark.parametrize("text", ["-5", "-1.5e-3", "+1", "-1.234,5", "-5%", "-", "a=b", "007", ""])
def test_numbers_and_plain_text_are_left_alone(text):
    assert as_text(text) == text


def test_a_clashing_column_of_the_users_is_renamed(read, tmp_path):
    raw = read("Prediction,prediction_input\n1,2\n")
    write_table(tmp_path / "out.csv", raw, {"prediction": [3.0]})
    assert rows_of(tmp_path / "out.csv") == [
        ["Prediction_input_input", "prediction_input", "prediction"],
        ["1", "2", "3.0"],
    ]


def test_the_name_chooses_the_format(tmp_path):
    frame = pd.DataFrame({"term": ["=x", None], "p": [np.nan, -1.0], "rows": [1, -2]})
    write_frame(tmp_path / "out.tsv.gz", frame)
    text = gzip.decompress((tmp_path / "out.tsv.gz").read_bytes()).decode()
    assert text.splitlines() == ["term\tp\trows", "'=x\t\t1", "\t-1.0\t-2"]
    with pytest.raises(InputError, match=r"written as \.csv"):
        write_frame(tmp_path / "out.xlsx", frame)
    assert not (tmp_path / "out.xlsx").exists()


def test_added_columns_of_another_length_are_refused(read, tmp_path):
    with pytest.raises(InputError, match="2 rows cannot be added"):
        write_table(tmp_path / "out.csv", read("a,b\n1,2\n"), {"c": [1, 2]})


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=5))
def test_no_digit_is_lost(tmp_path, values):
    write_frame(tmp_path / "out.csv", pd.DataFrame({"x": values}))
    assert [float(row[0]) for row in rows_of(tmp_path / "out.csv")[1:]] == values


@given(st.lists(st.text('-+.0123456789e, \r\n"é', max_size=5), min_size=1, max_size=4))
def test_a_block_of_cells_is_written_as_each_cell_would_be(tmp_path, cells):
    column = Cells.of(cells)
    raw = RawTable("t", ("a",), (column,), np.arange(len(cells)), ReadOptions())
    write_table(tmp_path / "out.csv", raw, {"b": np.ones(len(cells))})
    assert [row[0] for row in rows_of(tmp_path / "out.csv")[1:]] == list(map(as_text, cells))
    assert (tmp_path / "out.csv").read_bytes().startswith(b"a,") == "".join(cells).isascii()


def test_a_failure_midway_leaves_the_old_file(tmp_path):
    class Unwritable(float):
        def __float__(self):
            raise KeyboardInterrupt

    (tmp_path / "out.csv").write_text("old")
    frame = pd.DataFrame({"x": pd.Series([1.0] * 20_000 + [Unwritable()], dtype=object)})
    with pytest.raises(KeyboardInterrupt):
        write_frame(tmp_path / "out.csv", frame)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.tsv", "\t")])
@pytest.mark.parametrize("blank_line", [False, True])
def test_a_long_table_has_the_csv_modules_bytes(read, tmp_path, name, separator, blank_line):
    rng, count = np.random.default_rng(0), 45_000
    notes = rng.choice(["", "a,b", 'a "b"', "a\nb", "a\tb", "Köln"], count).tolist()
    typed = [["id", "note"], *([str(j), note] for j, note in enumerate(notes))]
    added = rng.integers(-800, 800, count) / 8
    given, expected = io.StringIO(), io.StringIO()
    csv.writer(given).writerows(typed[:5] + [[]] * blank_line + typed[5:])
    rows = ([*row, more] for row, more in zip(typed, ["lower", *added.tolist()], strict=True))
    csv.writer(expected, delimiter=separator).writerows(rows)
    write_table(tmp_path / name, read(given.getvalue().encode()), {"lower": added})
    assert (tmp_path / name).read_bytes() == expected.getvalue().encode("utf-8-sig")
