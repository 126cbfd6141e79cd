"""The values that SAS, Stata and SPSS files stand for, and those files' faults."""

import struct
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from fedquantile import Column, InputError
from fedquantile.steps.draft.kinds import column_kind
from fedquantile.study.mapping import as_mapping
from fedquantile.tables.readers.cells import ReadOptions
from fedquantile.tables.readers.files import read_table
from fedquantile.tables.typing import typed_frame

WRITERS = {
    "dta": pyreadstat.write_dta,
    "old dta": partial(pyreadstat.write_dta, version=11),
    "sav": pyreadstat.write_sav,
    "por": pyreadstat.write_por,
    "xpt": partial(pyreadstat.write_xport, file_format_version=5),
    "long xpt": pyreadstat.write_xport,
    "sas7bdat": pyreadstat.write_sas7bdat,
}
DOSES = {1: "0", 2: "0.5", 3: "20", 4: "80"}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(kind, x, **about):
    WRITERS[kind](pd.DataFrame({"x": x, "y": np.arange(len(x)) + 0.5}), "t", **about)
    return Path("t").read_bytes()


def write_catalog(name, labels):
    """The least of a catalogue that holds one numeric format: a header and four pages."""
    header = bytearray(write("sas7bdat", [1], is_64bit=False))
    header[15] = 0x63
    size, page = struct.unpack_from("<2i", header, 196)
    struct.pack_into("<i", header, 204, 4)
    block = struct.pack("<8x8s22x2i60x", name.ljust(8).encode(), len(labels), len(labels))
    for j, value in enumerate(labels):
        block += struct.pack("<2xh6xi8x", 24, j) + struct.pack(">d", -value)
    for label in labels.values():
        block += struct.pack("<8xh", len(label)) + label.encode() + b"\0"
    index = struct.pack("<856x4sih40xc", b"XLSR", 4, 16, b"O")
    pages = b"", index, b"", struct.pack("<22xh8x", len(block)) + block
    Path("t.sas7bcat").write_bytes(header[:size] + b"".join(p.ljust(page, b"\0") for p in pages))


def write_labelled(kind, x, labels):
    if kind in ("sas7bdat", "xpt"):
        write_catalog("DOSE", labels)
        return write(kind, x, variable_format={"x": "DOSE6."})
    return write(kind, x, variable_value_labels={"x": labels})


def numbers(mapping=None, **column):
    raw = read_table("t", options=ReadOptions(mapping=as_mapping(mapping)))
    return typed_frame(raw, [Column("x", **column)]).x.to_numpy()


@pytest.mark.parametrize("kind", ["dta", "old dta", "sav", "sas7bdat", "xpt"])
@pytest.mark.parametrize(
    ("labels", "values"),
    [
        (DOSES, [0, 0.5, 20, 80]),
        ({1: "0", 2: "1", 3: "2", 4: "Unknown"}, [0, 1, 2, np.nan]),
        ({1: "yes", 2: "no", 3: "?", 4: "missing"}, [1, 0, np.nan, np.nan]),
        ({1: "none", 2: "mild", 3: "severe", 4: "not recorded"}, [1, 2, 3, np.nan]),
        ({1: "1 = never", 4: "4 or more"}, [1, 2, 3, 4]),
        ({1: "<18", 2: "18-44", 3: "45-64", 4: "65+"}, [1, 2, 3, 4]),
    ],
)
def test_a_numeric_column_has_the_numbers_that_its_labels_state(kind, labels, values):
    write_labelled(kind, [1, 2, 3, 4], labels)
    np.testing.assert_array_equal(numbers(), values)


@pytest.mark.parametrize(
    "labels",
    [
        DOSES | {4: "80+"},
        DOSES | {1: "none"},
        {1: "0", 2: "5", 3: "20"},
        {1: "placebo", 2: "5 mg", 3: "20 mg", 4: "80 mg"},
    ],
)
def test_codes_of_quantities_are_refused_until_they_are_mapped(labels):
    write_labelled("sav", [1, 2, 3, 4], labels)
    with pytest.raises(InputError, match=r"column 'x' are codes.*mapping"):
        numbers()
    assert numbers({"columns": {"x": {"levels": DOSES}}}).tolist() == [0, 0.5, 20, 80]


def test_missing_codes_and_mappings_tell_values_from_labels_that_are_numbers():
    write_labelled("dta", [1, 2, 3], {1: "0", 2: "1", 3: "refused"})
    np.testing.assert_array_equal(numbers(missing_codes=(3,)), [0, 1, np.nan])
    write_labelled("dta", [1, 2, 3], {1: "0", 2: "1", 3: "2"})
    assert numbers({"columns": {"x": {"levels": {0: 10, 1: 20, 2: 30}}}}).tolist() == [10, 20, 30]


def test_a_zero_that_is_labelled_none_is_not_missing():
    write_labelled("sav", [0, 1], {0: "none"})
    assert numbers().tolist() == [0, 1]


def test_many_labels_that_are_numbers_are_drafted_as_numbers():
    write_labelled("dta", range(1, 41), {j: f"{j * j / 4}" for j in range(1, 41)})
    assert column_kind(read_table("t"), 0).numbers.tolist() == [j * j / 4 for j in range(1, 41)]


def test_a_damaged_catalogue_is_named():
    write_labelled("sas7bdat", [1, 2], DOSES)
    Path("t.sas7bcat").write_bytes(Path("t.sas7bcat").read_bytes()[:500])
    with pytest.raises(
        InputError, match=r"^t\.sas7bcat, which holds the value labels of t, is a d"
    ):
        numbers()


@pytest.mark.parametrize(
    ("kind", "shown", "origin", "unit"),
    [
        ("dta", "%td", "1960-01-01", "D"),
        ("dta", "%tdDD/NN/CCYY", "1960-01-01", "D"),
        ("dta", "%tc", "1960-01-01", "ms"),
        ("sav", "EDATE10", "1582-10-14", "s"),
        ("xpt", "DATE9.", "1960-01-01", "D"),
        ("sas7bdat", "E8601DT19.", "1960-01-01", "s"),
    ],
)
def test_dates_of_any_year(kind, shown, origin, unit):
    dates = ["1959-12-31", "2024-02-29", "12911-08-04", "NaT"]
    x = (np.array(dates, "datetime64[D]") - np.datetime64(origin)) / np.timedelta64(1, unit)
    write(kind, x, variable_format={"x": shown})
    assert list(read_table("t").columns[0]) == [*dates[:3], ""]
    assert "dates" in column_kind(read_table("t"), 0).reason


@pytest.mark.parametrize(
    ("kind", "shown", "unit"),
    [("sav", "TIME8", 1), ("sav", "DTIME11", 1), ("xpt", "TIME8.", 1), ("dta", "%tcHH:MM", 1000)],
)
def test_durations_are_seconds_however_long(kind, shown, unit):
    write(kind, [600.0 * unit, 30 * 3600.0 * unit], variable_format={"x": shown})
    assert numbers().tolist() == [600, 30 * 3600]
    assert read_table("t").columns[0].declared.label == "x (seconds)"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_transport_file_in_either_usual_encoding(encoding):
    content = write("xpt", ["?" * 16, "mild"])
    Path("t").write_bytes(content.replace(b"?" * 16, "léger, 5 €".encode(encoding).ljust(16)))
    assert list(read_table("t").columns[0]) == ["léger, 5 €", "mild"]


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("n_rows", [1, 57, 80])
def test_a_file_is_read_whole_or_refused(kind, n_rows):
    content = write(kind, ["abcde"] * n_rows)
    y = [j + 0.5 for j in range(n_rows)]
    assert typed_frame(read_table("t"), [Column("y")]).y.tolist() == y
    # At every 80 bytes too, where a transport file could end.
    for length in [*range(100, len(content), len(content) // 30), *range(960, 2080, 80)]:
        Path("t").write_bytes(content[:length])
        try:
            assert typed_frame(read_table("t"), [Column("y")]).y.tolist() == y
        except InputError as error:
            assert "Copy it again" in str(error) or "no rows" in str(error)


@pytest.mark.parametrize("kind", ["dta", "old dta"])
@pytest.mark.parametrize("lost", [1, 20, 40])
def test_a_stata_file_cut_off_in_its_labels_is_refused(kind, lost):
    content = write_labelled(kind, [1, 2, 3, 4], DOSES)
    Path("t").write_bytes(content[:-lost])
    with pytest.raises(InputError, match="Copy it again"):
        numbers()


def test_a_transport_file_that_states_its_rows_is_refused_if_cut_between_them():
    Path("t").write_bytes(write("long xpt", range(20))[:-80])
    with pytest.raises(InputError, match="cut-off"):
        numbers()


def test_stata_may_name_labels_that_it_never_defined():
    content = write_labelled("old dta", [1, 2], {1: "a"})
    Path("t").write_bytes(content[: -(40 + 8 + 8 + 2)])  # the whole table of labels
    assert numbers().tolist() == [1, 2]


@pytest.mark.parametrize("kind", ["xpt", "long xpt"])
def test_a_transport_file_of_two_data_sets_is_refused(kind):
    content = write(kind, [1.0, 2.0])
    Path("t").write_bytes(content + content[240:])
    with pytest.raises(InputError, match="holds 2 data sets"):
        numbers()
