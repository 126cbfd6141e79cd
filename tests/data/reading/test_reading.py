import csv
import gzip
import io
import os
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedquantile import Column, DataWarning, InputError, Study, summarize
from fedquantile.notes import recorded
from fedquantile.tables.readers.cells import ReadOptions
from fedquantile.tables.readers.files import read_table
from fedquantile.tables.typing import column_levels, typed_frame

STUDY = Study(
    outcome="cost",
    id="id",
    columns=[
        Column("body mass"),
        Column("town", "categorical", ("Zürich", "Köln")),
        Column("smoker", "categorical", ("no", "yes")),
    ],
)
CLEAN = """id,town,body mass,smoker,cost
001,Zürich,22.5,yes,1234.5
002,Köln,,no,-87.25
003,Köln,31.125,no,15000
"""
HEADER, _, BODY = CLEAN.partition("\n")
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "space after the separator": CLEAN.replace(",", ", "),
    "spaces": CLEAN.replace("body mass", '"body mass"').replace(",,", ",NA,").replace(",", "  "),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "german excel": ("Größe – äöüß, 2024;;;;\n;;;;\n" + GERMAN + ";;;;\n").encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "title": "Costs, by patient\n\n" + CLEAN,
    "title that is the outcome": "cost\n" + CLEAN,
    "export details": "Exported,2024-01-02\nOutcome,cost\n\n" + CLEAN,
    "group names": "who,who,what,what,what\n" + CLEAN,
    "separator line": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("002", "\n,,,,\n  \n002") + "\n\n",
    "separator after each row": CLEAN.replace("\n", ",\n"),
    "separator after data rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "separator after the header": HEADER + ",\n" + BODY,
    "header again": CLEAN.replace("003", HEADER + "\n003"),
    "header spelling": " ID ,Town,BODY_MASS,Smoker ,COST\n" + BODY,
    "missing as a word": CLEAN.replace(",,", ",N/A,"),
    "missing as a point": GERMAN.replace(";;", ";.;"),
    "yes and no as flags": CLEAN.replace("yes", "TRUE").replace("no", "False"),
    "yes and no as floats": CLEAN.replace("yes", "1.0").replace("no", "0.0"),
    "level spelling": CLEAN.replace("Zürich", " ZÜRICH\0"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("15000", '"15,000"'),
    "thousands points": GERMAN.replace("1234", "1.234").replace("15000", "15.000"),
    "thousands spaces": GERMAN.replace("1234", "1\u00a0234").replace("15000", "15 000"),
    "currency": CLEAN.replace("1234", "$1234").replace("-87", "-$87"),
    "typographic minus": CLEAN.replace("-", "−"),
    "gzip": gzip.compress(GERMAN.encode("cp1252")),
}


def assert_clean(raw):
    frame = typed_frame(raw, [STUDY.outcome_column, *STUDY.columns])
    assert frame["cost"].tolist() == [1234.5, -87.25, 15000]
    np.testing.assert_array_equal(frame["body mass"], [22.5, np.nan, 31.125])
    assert frame["town"].tolist() == ["Zürich", "Köln", "Köln"]
    assert frame["smoker"].tolist() == ["yes", "no", "no"]
    assert column_levels(raw, raw.require("id")).tolist() == ["001", "002", "003"]


@pytest.mark.parametrize("known", [(), STUDY.names], ids=["outcome", "study"])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_result(read, name, known):
    assert_clean(read(VARIANTS[name], expect=["cost"], known=known))


@pytest.mark.parametrize("name", ["clean", "german excel", "title", "export details"])
def test_the_header_is_found_without_any_name(read, name):
    assert_clean(read(VARIANTS[name]))


@pytest.mark.parametrize(
    "below",
    [
        "Total,,,,16147.25\n",
        "Total,,,,1\n",
        "Sum,,53.625,,16147.25\nMean,,26.81,,5382.4\n",
        "\nSource: the registry\n(3 rows)\n",
    ],
)
def test_totals_and_notes_are_skipped_with_a_remark(read, below):
    with recorded() as notes:
        assert_clean(read(CLEAN + below, expect=["cost"]))
    (note,) = notes
    assert re.search("line [56] on", note.text) and note.warning is None


def test_totals_with_no_label_are_skipped_but_a_level_named_total_is_not(read):
    rows = "".join(f"p{j},{j}\n" for j in range(1, 21))
    assert read("id,cost\n" + rows + ",210\n").n_rows == 20
    assert read("id,cost\n" + rows + "Total,195\n").n_rows == 20  # from before an edit
    assert read("id,cost\n" + rows + ",21\n").n_rows == 21
    assert read("knee,cost\ntotal,1\npartial,2\ntotal,3\n").n_rows == 3
    assert read("rating,cost\ngood,1\npoor,2\naverage,7\n").n_rows == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (CLEAN.replace("cost", "costs"), "Did you mean 'costs'"),
        (BODY, "no column 'cost'; its header reads '001'"),
        (CLEAN.replace("22.5", "22,5"), "line 2 has 6 cell"),
        (CLEAN.replace("Köln,,", "Köln,"), "line 3 has 4 cell"),
        (CLEAN.replace("002", "a note\n002"), "line 3 has 1 cell"),
        (CLEAN[:-10], "line 4 has 3 cell.*cut off"),
        (CLEAN + "00", "line 5 has 1 cell.*cut off"),
        (CLEAN + "004;Köln;20;no;5\n", "line 5 has 1 cell"),
        (b"**COMPRESSED** " * 5, "PROC CPORT"),
        (CLEAN.replace("1234.5", '"1234.5'), "line 2: a quotation mark"),
        ("x\tcost\n1\t5\t6\n2\t7\t8\n", "row.names = FALSE"),
        ("COST,Cost\n1,5\n", "2 different columns named"),
        (CLEAN.encode("utf-16") + b"\x00\xd8a\x00", "not (a table of|utf-16) text.*encoding="),
        (gzip.compress(CLEAN.encode())[:-12], "damaged gzip"),
        (b"\xd0\xcf\x11\xe0 and so on", "old .* workbook"),
        (b"PK\x03\x04 and so on", "not an .xlsx workbook"),
        (b"PAR1\x15 and so on", "damaged Parquet"),
        (bytes(range(256)), "not a table of text"),
    ],
    ids=range(20),
)
def test_a_refusal_names_the_file_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=message) as error:
        read(content, expect=["cost"])
    assert "table.csv" in str(error.value)


def test_options_decide(read):
    assert list(read("town,cost\nОмск,1\n".encode("cp1251"), encoding="cp1251").columns[0]) == [
        "Омск"
    ]
    assert_clean(read(CLEAN.replace(",", ":"), separator=":"))
    assert read("a,b\nc,d\n1,2\n", header_line=2).header == ("c", "d")
    with pytest.raises(InputError, match="sheet= does not apply"):
        read(CLEAN, sheet="data")
    with pytest.raises(InputError, match="no row at line 9"):
        read(CLEAN, header_line=9)


@pytest.mark.parametrize(
    "option", [{"separator": ";;"}, {"decimal": "x"}, {"encoding": "hex"}, {"header_line": 0}]
)
def test_impossible_options_are_refused(option):
    with pytest.raises(InputError, match="="):
        ReadOptions(**option)


def test_one_column_with_decimal_commas_is_not_split(read):
    raw = read("cost\n1,5\n2,25\n", expect=["cost"])
    assert typed_frame(raw, [Column("cost")])["cost"].tolist() == [1.5, 2.25]


def test_lines_count_titles_blanks_and_breaks_inside_cells(read):
    raw = read('title\n\nnote,cost\n"two\nlines",1\n\nplain,2\n', expect=["cost"])
    assert raw.lines.tolist() == [4, 7]


def test_a_long_table_keeps_its_order_and_reports_progress(tmp_path):
    (tmp_path / "long.csv").write_text("a,b\n" + "".join(f"{j},x\n" for j in range(45_000)))
    done = []
    raw = read_table(tmp_path / "long.csv", progress=lambda what, share: done.append(share))
    assert typed_frame(raw, [Column("a")])["a"].tolist() == list(range(45_000))
    assert raw.columns[0][44_000] == "44000"
    assert len(done) == 2 and 0 < done[0] < done[1] <= 1


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in tmp_path, tmp_path / "absent.csv":
        with pytest.raises(InputError, match="Cannot read"):
            read_table(path)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_a_pipe_is_read():
    out, into = os.pipe()
    os.write(into, CLEAN.encode())
    os.close(into)
    assert_clean(read_table(f"/dev/fd/{out}"))
    os.close(out)


@given(
    rows=st.lists(
        st.tuples(
            st.floats(allow_nan=False, allow_infinity=False),
            st.text('aé ,;|\t"\n=', max_size=6).map("x{}".format),
        ),
        min_size=1,
        max_size=8,
    ),
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_whatever_is_saved_is_read_back(read, rows, separator, mark, encoding):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    writer.writerow(["note", "cost", "half"])
    writer.writerows([note, repr(x).replace(".", mark), f"0{mark}5"] for x, note in rows)
    raw = read(text.getvalue().encode(encoding), expect=["cost"])
    assert list(raw.columns[0]) == [note for _, note in rows]
    assert typed_frame(raw, [Column("cost")])["cost"].tolist() == [x for x, _ in rows]


@settings(max_examples=300)
@given(
    edits=st.lists(
        st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 9), st.binary(max_size=2))
        | st.tuples(st.integers(0, len(CLEAN)), st.just(0), st.sampled_from([b'"', b",", b"\n"])),
        max_size=4,
    )
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(read, edits):
    data = CLEAN.encode()
    for start, length, new in edits:
        data = data[:start] + new + data[start + length :]
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            frame = typed_frame(read(data, expect=["cost"]), [STUDY.outcome_column, *STUDY.columns])
    except InputError as error:
        assert "table.csv" in str(error) and "\n" not in str(error)
    else:
        assert isinstance(frame, pd.DataFrame) and len(frame) and frame["cost"].dtype == float


def test_python_is_advised_of_arguments_that_summarize_takes(tmp_path):
    study = Study(outcome="cost", columns=[Column("age")])
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.integers(20, 90, 80), "cost": rng.integers(1000, 9999, 80)})
    path, same = tmp_path / "t.csv", {"site": "north", "only": "coefficients"}
    rows.assign(cost=rows.cost / 1000).to_csv(path, sep=";", float_format="%.3f", index=False)
    with pytest.raises(InputError, match=r"Give decimal=.\.. to read .* or decimal=.,. to read"):
        summarize(study, path, **same)
    assert summarize(study, path, decimal=",", **same) == summarize(study, rows, **same)
    with pytest.raises(InputError, match=r"no row at line 99 \(header_line=\)"):
        summarize(study, path, header_line=99, **same)
    with pytest.raises(InputError, match="decimal= is for reading a file"):
        summarize(study, rows, decimal=",", **same)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("row", [0, 198, 199, 200, 450, 799])
def test_one_odd_line_among_plain_ones_keeps_its_cells_and_the_line_numbers(tmp_path, end, row):
    header, rest = ",".join(f"c{j}" for j in range(200)), ",0" * 198

    def read_with(odd):
        lines = [f"{i},a{rest}" for i in range(800)]
        lines.insert(row, odd)
        (tmp_path / "t.csv").write_bytes(end.join([header, *lines]).encode())
        return read_table(tmp_path / "t.csv", expect=["c0"])

    for skipped in (header, "", "," * 199):
        table = read_with(skipped)
        assert list(table.columns[0]) == list(map(str, range(800)))
        assert list(table.lines) == [i + 2 + (i >= row) for i in range(800)]
    table = read_with(f'x,"b,{end}c"{rest}')
    assert list(table.columns[1]) == ["a"] * row + [f"b,{end}c"] + ["a"] * (800 - row)
    assert list(table.lines) == [i + 2 + (i > row) for i in range(801)]
    for uneven in ("a note", f"1,a,b{rest}"):
        with pytest.raises(InputError, match=f"line {row + 2} has"):
            read_with(uneven)
