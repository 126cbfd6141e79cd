"""What Windows, network drives and other programs do to a study's files."""

import json
import os
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

RUN = "run all.csv --outcome cost --site-column site --include age,ward -o out"


@pytest.fixture
def study(cli, patients):
    Path("s [1]").mkdir()
    tables = [patients(j, 90).assign(ward=np.resize(["A", "Gériatrie"], 90)) for j in (0, 1)]
    for j, table in enumerate(tables):
        table.to_csv(f"{j}.csv", index=False)
    pd.concat(tables, keys=["a", "b"], names=["site"]).to_csv("all.csv")
    cli("init 0.csv --outcome cost --include age,ward")
    for j in (0, 1):
        cli(f"summarize study.toml {j}.csv --site s{j} --only coefficients -o 's [1]/{j}.json'")


def table(cli, files="'s [1]/0.json' 's [1]/1.json'"):
    cli(f"combine study.toml {files} -o m.json --table c.csv")
    return Path("c.csv").read_bytes()


def test_patterns_are_expanded_and_excel_can_read_the_table(cli, study):
    assert table(cli, "'s [1]/*.json'") == table(cli)
    assert table(cli).startswith(b"\xef\xbb\xbf")
    assert "Gériatrie" in table(cli).decode()
    assert "Cannot read x/*.json" in cli("combine study.toml x/*.json -o m.json", ok=False).err


def test_a_json_tool_may_write_whole_numbers_without_a_point(cli, study):
    def number(text):
        return int(float(text)) if float(text).is_integer() else float(text)

    cli("personalize study.toml 0.csv --site s0 -o p.json")
    expected = table(cli)
    for file in map(Path, ("s [1]/0.json", "m.json", "p.json")):
        before = json.dumps(json.loads(file.read_bytes()))
        file.write_text(after := json.dumps(json.loads(before, parse_float=number)))
        cli(f"inspect '{file}'")
    assert after != before
    assert table(cli) == expected
    file.write_text(after.replace('"s0"', '"s9"'))
    assert "edited or damaged" in cli("inspect p.json", ok=False).err


def test_a_drive_on_which_every_inode_is_zero(cli, study, monkeypatch):
    expected, real = table(cli), Path.stat

    def without_inode(path, **more):
        status = real(path, **more)
        return os.stat_result((status[0], 0, *status[2:]))

    monkeypatch.setattr(Path, "stat", without_inode)
    assert table(cli) == expected
    assert "also an input" in cli("init 0.csv --outcome cost -o ./0.csv", ok=False).err


def test_results_have_the_folders_rights_and_are_never_mixed(cli, study, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    # On Windows, a folder made with mode 700 passes its author's sole rights on to its files.
    modes, mkdir, replace = set(), os.mkdir, os.replace
    monkeypatch.setattr(os, "mkdir", lambda path, mode=0o777: modes.add(mode) or mkdir(path, mode))
    cli(RUN)
    assert modes == {0o777}
    usual = stat.S_IMODE(Path("0.csv").stat().st_mode)
    for path in files():
        private = path.suffix == ".private-rows"
        assert stat.S_IMODE(path.stat().st_mode) == (0o600 if private else usual)

    def held_open(source, target):
        if Path(target) == Path("out/summaries/2-b.json"):
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    before = files()
    monkeypatch.setattr(os, "replace", held_open)
    assert "2-b.json: Access is denied" in cli(f"{RUN} --quantile 0.5", ok=False).err
    assert files() == before
