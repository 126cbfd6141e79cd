"""Input past a stated limit is refused before it is held in memory."""

import gzip
import tracemalloc
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from fedquantile.study import limits

INIT = "init t --outcome y"


def refusal(cli, line):
    import fedquantile.cli.drafting  # noqa: F401  (the import's memory is not the file's)

    tracemalloc.start()
    try:
        return cli(line, ok=False).err, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("unit", "message"), [(b"a", "a line of over 4,000,000 bytes"), (b"y,x\n", "200 times")]
)
def test_a_gigabyte_in_a_small_gzip_file(cli, unit, message):
    Path("t").write_bytes(gzip.compress(unit * (10**6 // len(unit))) * 1000)
    said, peak = refusal(cli, INIT)
    assert message in said
    assert peak < 20e6


def test_a_workbook_that_unpacks_too_far(cli):
    with zipfile.ZipFile("t", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", bytes(limits.ALWAYS_UNPACKED_BYTES + 1))
    assert "200 times" in cli(INIT, ok=False).err


def test_too_many_columns(cli, patients):
    Path("t").write_text("y" + ",x" * limits.MAX_TABLE_COLUMNS + "\n1,2\n")
    assert "50,001 columns, over the limit of 50,000" in cli(INIT, ok=False).err
    spare = pd.DataFrame(0, range(30), [f"x{j}" for j in range(limits.MAX_DRAFT_COLUMNS)])
    spare.join(patients(0, 30).rename(columns={"cost": "y"})).to_csv("t", index=False)
    assert "over the limit of 2,000" in cli(INIT, ok=False).err
    cli(f"{INIT} --include age")


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ("".join(f"[columns.x{j}]\n" for j in range(1001)), "1,001 terms"),
        (f"quantiles = {[j / 201 for j in range(1, 201)]}\n[columns.x]", "200 quantiles"),
        (".".join(["a", '"b.c"', " 'd' "] * 30_000) + " = 1", "line 2 has a key of over 32 parts"),
        (f"[{'a.' * 100_000}a]", "line 2 has a key of over 32 parts"),
        (f"name = {'9' * 100_000}", "too many digits"),
        (f"classes = [0x{'f' * 100_000}]", "too many digits"),
        (f"missing_codes = {list(range(1001))}\n[columns.x]", "1,001 codes"),
    ],
    ids=["terms", "quantiles", "key", "section", "integer", "hexadecimal", "codes"],
)
def test_a_study_is_refused_before_the_table_is_opened(cli, study, message):
    Path("study.toml").write_text(f'outcome = "y"\n{study}')
    assert message in cli("summarize study.toml absent.csv --site a -o a.json", ok=False).err


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs/tables.md").read_text("utf-8")
    stated = page.partition("## Limits")[2]
    values = [value for name, value in vars(limits).items() if name.startswith("MAX_")]
    assert [value for value in values if f"| {value:,}" not in stated] == []
