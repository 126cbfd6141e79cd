import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import fedquantile as fq

AGE = fq.Column("age", unit="years")
SMOKER = fq.Column("smoker", "categorical", ("no", "yes", "once"))
STUDY = fq.Study(outcome="cost", columns=(AGE, SMOKER), bounds=(0, math.inf), id="patient")


def test_the_fingerprint_ignores_formatting(tmp_path):
    path = tmp_path / "study.toml"
    path.write_bytes(
        b'\xef\xbb\xbfid="Patient"\r\noutcome = "Cost" # ours\r\nbounds=[0.0,inf]\r\n'
        b"quantiles=[0.90,0.5,1e-1]\r\nconfidence_level=[0.9]\r\n"
        b'[columns.smoker]\r\nlevels=["no","once","yes"]\r\ntype="categorical"\r\n'
        b'[columns.AGE]\r\nunit="years"\r\n'
    )
    assert fq.Study.load(path).fingerprint == STUDY.fingerprint


@pytest.mark.parametrize(
    "change",
    [
        {"outcome": "stay"},
        {"outcome_unit": "EUR"},
        {"name": "second"},
        {"quantiles": (0.5,)},
        {"confidence_levels": (0.8,)},
        {"bounds": (1.0, math.inf)},
        {"weight": "w"},
        {"id": None},
        {"columns": (AGE,)},
        {"columns": (replace(AGE, unit="months"), SMOKER)},
        {"columns": (AGE, replace(SMOKER, levels=("yes", "no", "once")))},
    ],
)
def test_the_fingerprint_follows_meaning(change):
    assert replace(STUDY, **change).fingerprint != STUDY.fingerprint


@given(st.text(min_size=1), st.text().filter(str.strip), st.text())
def test_any_names_survive_the_file(tmp_path, name, level, unit):
    column = fq.Column("c" + name, "categorical", (level, level.strip() + "2"), unit)
    study = fq.Study(outcome="y" + name, columns=[column], name=unit)
    study.save(tmp_path / "study.toml")
    assert fq.Study.load(tmp_path / "study.toml") == study


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('outcome = "y"\nquantile = 0.5\n[columns.a]', "unknown field `quantile`"),
        ('outcome = "y"\nconfidence_level = 90.0\n[columns.a]', "between 0 and 1"),
        ('outcome = "y"\n[columns.a]\nlevels = ["p"]', "'a': list levels if"),
        ('outcome = "y"\n[columns.Y]', "more than once"),
        ('outcome = "y"\nbounds = [1, 0]\n[columns.a]', "lowest, highest"),
        ('outcome = "y"\ntask = "classification"\n[columns.a]', "two classes"),
        ("outcome = y", "line 1"),
    ],
)
def test_a_mistaken_file_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(fq.InputError, match=rf"study\.toml.*{cause}"):
        fq.Study.load(tmp_path / "study.toml")
