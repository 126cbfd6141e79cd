"""A site whose table has its own names, codes and units."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq

STUDY = fq.Study(
    outcome="cost",
    columns=[
        fq.Column("age", range=(0, 110), label="Age"),
        fq.Column("bmi"),
        fq.Column("smoker", "categorical", ("no", "yes")),
    ],
)
MAPPING = """
missing_codes = [-999]
[columns.cost]
name = "Kosten"
factor = 0.125
[columns.age]
name = "Alter"
factor = 0.25
offset = 16
[columns.smoker]
name = "Raucher"
levels = { 1 = "yes", 2 = "no" }
missing_codes = [9]
"""
SUMMARIZE = "summarize study.toml own.csv --site north --mapping site.toml -o own.json"


@pytest.fixture
def tables(cli, patients):
    """The same rows in the study's terms and in the site's. All conversions are exact."""
    plain = patients(1, 200)[["age", "bmi", "smoker", "cost"]].round({"age": 0})
    plain.loc[:4, "age"] = plain.loc[5:9, "smoker"] = plain.loc[10:14, "bmi"] = np.nan
    own = pd.DataFrame(
        {
            "age": "not this one",
            "Alter": (4 * (plain.age - 16)).fillna(-999),
            "bmi": plain.bmi.fillna(-999),
            "Raucher": plain.smoker.map({"yes": 1, "no": 2}).fillna(9),
            "Kosten": 8 * plain.cost,
        }
    )
    STUDY.save("study.toml")
    Path("site.toml").write_text(MAPPING)
    plain.to_csv("plain.csv", index=False)
    own.to_csv("own.csv", index=False)
    return plain, own


def test_a_mapped_table_gives_the_plain_tables_summary(cli, tables):
    cli("summarize study.toml plain.csv --site north -o plain.json")
    cli(SUMMARIZE)
    assert Path("own.json").read_bytes() == Path("plain.json").read_bytes()


@pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")
def test_python_maps_a_frame_as_the_command_does_a_file(tables):
    plain, own = tables
    settings = {"site": "north", "only": "coefficients"}
    expected = fq.summarize(STUDY, plain, **settings)
    assert fq.summarize(STUDY, own, mapping="site.toml", **settings) == expected
    assert fq.summarize(STUDY, "own.csv", mapping="site.toml", **settings) == expected


def test_personalize_and_predict_take_it_and_the_rows_are_written_as_typed(cli, tables):
    cli("personalize study.toml plain.csv --site north -o plain.json")
    cli("personalize study.toml own.csv --site north --mapping site.toml -o own.json")
    assert Path("own.json").read_bytes() == Path("plain.json").read_bytes()
    cli("predict own.json plain.csv -o a.csv")
    tables[1].drop(columns="Kosten").to_csv("new.csv", index=False)
    cli("predict own.json new.csv --mapping site.toml -o b.csv")
    a, b = pd.read_csv("a.csv"), pd.read_csv("b.csv")
    pd.testing.assert_frame_equal(a.iloc[:, -3:], b.iloc[:, -3:])
    pd.testing.assert_frame_equal(pd.read_csv("new.csv"), b.iloc[:, :-3])
    Path("site.toml").write_text(MAPPING + "[columns.bmii]\nfactor = 2")
    refusal = cli("predict own.json new.csv --mapping site.toml -o b.csv", ok=False).err
    assert "[columns.bmii], which is not in the study" in refusal


def test_init_drafts_in_the_mapped_names(cli, tables):
    said = cli("init own.csv --outcome cost --mapping site.toml -o draft.toml")
    drafted = fq.Study.load("draft.toml")
    assert [(c.name, c.levels) for c in drafted.columns] == [
        (c.name, c.levels) for c in STUDY.columns
    ]
    assert said.err == ""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("columns.age", "columns.Alter", "[columns.Alter], which is not in the study"),
        ('"Alter"', '"Altr"', "from the column 'Altr', which the table lacks"),
        ("offset", "ofset", "unknown field `ofset`"),
        ("0.25", '"0.25"', "[columns.age]: Expected `float | null`, got `str`"),
        ('2 = "no"', '2 = "no", "1.0" = "no"', "[columns.smoker]: levels has '1' and '1.0'"),
        ("0.25", "0", "factor not 0"),
        ("0.25", "25", "outside the study's range, 0 to 110"),
        ("missing_codes = [9]", "factor = 2", "'smoker' has levels, so"),
        ("missing_codes = [9]", "", "'9.0' (5 rows), which the study does not list"),
        ('"no"', '"never"', "'never'"),
    ],
)
def test_a_wrong_mapping_is_refused(cli, tables, old, new, message):
    Path("site.toml").write_text(MAPPING.replace(old, new))
    assert message in cli(SUMMARIZE, ok=False).err


def test_a_factor_does_not_hide_a_code(cli, tables):
    tables[1].replace({"Kosten": dict.fromkeys(tables[1].Kosten[:8], -99)}).to_csv("own.csv")
    assert "'cost' has -99 in" in cli(SUMMARIZE, ok=False).err


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"levels": {1: "yes", "1": "no"}}, "levels has 1 and '1'"),
        ({"levels": {"a": "yes", "a ": "no"}}, "levels has 'a' and 'a '"),
        ({"levels": ["yes"]}, "Expected `object`, got `array` - at `levels`"),
        ({"factor": object()}, "is not a setting"),
        ("Raucher", "Expected `object`, got `str`"),
    ],
)
def test_a_wrong_dict_is_refused_with_its_column(tables, section, message):
    with pytest.raises(fq.InputError, match=rf"mapping: \[columns.smoker\]: .*{message}"):
        fq.summarize(STUDY, tables[0], site="north", mapping={"columns": {"smoker": section}})


@pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")
@pytest.mark.parametrize("written", ["{}", "{}.0", "{}.00", "{},0"])
def test_codes_are_mapped_however_they_are_written(tables, written):
    study = fq.Study(outcome="cost", columns=[fq.Column("arm", "categorical", (1, 2))])
    plain = tables[0].assign(arm=np.resize([1, 1, 2], 200))
    plain.assign(arm=(3 - plain.arm).map(written.format)).to_csv("own.csv")
    swap = {"columns": {"arm": {"levels": {np.int64(1): np.int64(2), 2: 1}}}}
    same = {"site": "north", "only": "coefficients"}
    assert fq.summarize(study, "own.csv", mapping=swap, **same) == fq.summarize(
        study, plain, **same
    )
