"""Tables whose cells do not mean what they seem to, through the commands."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq

N = 300
SUMMARIZE = "summarize study.toml t.csv --site north --only coefficients -o north.json"


@pytest.fixture
def table(patients):
    return patients(1, N)[["age", "bmi", "smoker", "cost"]]


@pytest.fixture
def init(cli):
    """Drafts a study of a frame, and returns it with all that the command printed."""

    def run(frame, more="", file="t.csv"):
        if frame is not None:
            frame.to_csv(file, index=False)
        ended = cli(f"init {file} --outcome cost {more}")
        return fq.Study.load("study.toml"), ended.out + ended.err

    return run


def columns(study):
    return {column.name: column.levels for column in study.columns}


def slopes(cli, files="north.json"):
    cli(f"combine study.toml {files} -o model.json --table c.csv")
    return pd.read_csv("c.csv").query("quantile == 0.5").set_index("term")["estimate"]


def edit(old, new):
    text = Path("study.toml").read_text("utf-8")
    assert old in text
    Path("study.toml").write_text(text.replace(old, new, 1), "utf-8")


def test_an_ordinary_table_raises_nothing(cli, init, table):
    assert "warning" not in init(table)[1]
    assert "note" not in init(table)[1]
    assert cli(SUMMARIZE).err == ""


@pytest.mark.parametrize(
    ("name", "spell"),
    [("PatientID", "{}"), ("record_id", "{}"), ("mrn", "{:08}"), ("who", "P{:04}"), ("nr", "{}")],
)
def test_an_identifier_that_repeats_is_drafted_as_the_id(init, table, name, spell):
    study, said = init(table.assign(**{name: [spell.format(1 + j // 3) for j in range(N)]}))
    assert study.id == name
    assert name not in columns(study)
    assert f"Rows with one value of {name!r} belong together" in said
    assert init(None, f"--exclude {name}")[0].id == name
    assert init(None, "--id false")[0].id is False


def test_an_identifier_that_cannot_serve_is_refused_until_it_is_settled(cli, init, table):
    for ids in (np.arange(N) % 10, np.where(np.arange(N) < 5, np.nan, np.arange(N) // 2)):
        table.assign(patient_id=ids).to_csv("t.csv", index=False)
        assert "give --id false" in cli("init t.csv --outcome cost", ok=False).err
        init(None, "--id false")
        cli(SUMMARIZE)


def test_the_drafted_id_keeps_coverage_for_new_patients(cli, init):
    def visits(seed, people, each):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(people, 6)).round(3)
        rows = pd.DataFrame(X).add_prefix("x").assign(cost=rng.normal(size=people))
        rows = rows.assign(patient_no=rng.permutation(people)).loc[rows.index.repeat(each)]
        return rows.assign(cost=rows.cost + rng.normal(0, 0.02, len(rows)))

    init(visits(0, 240, 6))
    cli("personalize study.toml t.csv --site north -o p.json")
    visits(1, 2000, 1).to_csv("new.csv", index=False)
    cli("predict p.json new.csv -o out.csv")
    out = pd.read_csv("out.csv")
    assert 0.8 < out.cost.between(out.lower, out.upper).mean() < 0.98


def test_people_who_repeat_are_refused_where_the_study_has_no_id(cli, init, table):
    init(table)
    table.assign(patient_id=np.arange(N) // 2).to_csv("t.csv", index=False)
    assert 'put id = "patient_id" in the study' in cli(SUMMARIZE, ok=False).err
    assert "150 values" in cli("personalize study.toml t.csv --site n -o p.json", ok=False).err


@pytest.mark.parametrize("code", [-999, 99, 999.9, -9, 0])
def test_a_code_is_named_and_once_declared_is_missing(cli, init, table, code):
    table.loc[::25, "age"] = code
    table.to_csv("t.csv", index=False)
    assert f"--missing-code age={code}" in cli("init t.csv --outcome cost", ok=False).err
    for option in (f"age={code}", code):
        init(None, f"--missing-code {option}")
        assert "code" not in cli(SUMMARIZE).err
        assert slopes(cli)["age"] == pytest.approx(0.1, abs=0.02)
    init(None, "--missing-code age=false")
    assert "code" not in cli(SUMMARIZE).err
    assert fq.load("north.json").moments.mean[0] == pytest.approx(
        table.age.mean(), abs=table.age.sem()
    )


def test_a_code_in_the_outcome_or_among_levels_is_named(cli, init, table):
    table.loc[::25, ["cost", "smoker"]] = [-999, "-99"]
    table.to_csv("t.csv", index=False)
    assert "-999 in 'cost'" in cli("init t.csv --outcome cost", ok=False).err
    assert init(None, "--missing-code cost=-999")[0].outcome_missing_codes == (-999,)
    assert "# missing_codes = [-99]" in Path("study.toml").read_text()
    assert columns(init(None, "--missing-code -999,-99")[0])["smoker"] == ("no", "yes")


def test_a_range_refuses_a_sites_rows_with_the_line(cli, init, table):
    init(table)
    edit("[columns.age]", "[columns.age]\nrange = [18, 110]")
    table.loc[5, "age"] = 550
    table.to_csv("t.csv", index=False)
    assert "range, 18 to 110: first 550 on line 7" in cli(SUMMARIZE, ok=False).err


def test_special_missing_values_are_no_level(init, table):
    table.loc[::10, "smoker"], table.loc[1::10, "smoker"] = ".a", ".Z"
    flag = np.resize(["0", "1", "1", ".b", "._"], N)
    study, _ = init(table.assign(flag=flag))
    assert columns(study) == {"age": (), "bmi": (), "smoker": ("no", "yes"), "flag": ()}


def test_numbers_that_are_no_quantities_are_left_out_or_flagged(init, table):
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700, N), "D")
    out = {
        "seen": days.strftime("%Y%m%d"),
        "month": days.strftime("%Y%m"),
        "operated": days.strftime("%d%m%Y"),
        "pupil_no": rng.permutation(5000)[:N] + 10_000,
        "hospital": rng.integers(100, 140, N),
        "baseline_complete": rng.choice([0, 2], N),
        "redcap_repeat_instance": rng.integers(1, 4, N),
    }
    flagged = {"ethnicity": rng.integers(1, 6, N), "entry": rng.integers(45_000, 45_700, N)}
    honest = {"children": rng.integers(0, 5, N), "treatment_complete": rng.integers(0, 2, N)}
    study, said = init(table.assign(**out, **flagged, children=honest["children"]))
    assert list(columns(study)) == ["age", "bmi", "smoker", *flagged, "children"]
    assert all(f'#   "{name}": it' in Path("study.toml").read_text() for name in out)
    assert '# levels = ["1", "2", "3", "4", "5"]' in Path("study.toml").read_text()
    assert "comments on 'ethnicity', 'entry'" in said and "warning" not in said
    study, said = init(table.assign(**honest))
    assert honest.keys() <= columns(study).keys()
    assert "warning" not in said


def test_a_few_hospital_numbers_are_levels(init, table):
    study, _ = init(table.assign(hospital=np.resize([101, 205, 310], N)))
    assert columns(study)["hospital"] == ("101", "205", "310")


def test_names_that_differ_in_underscores_are_two_columns(cli, init, table):
    rng = np.random.default_rng(0)
    one, other = rng.integers(0, 2, (2, N))
    table = table.assign(sym___1=one, sym____1=other, cost=table.cost + 5 * one - 5 * other)
    init(table)
    table[table.columns[::-1]].to_csv("t.csv", index=False)
    cli(SUMMARIZE)
    np.testing.assert_allclose(slopes(cli)[["sym___1", "sym____1"]], [5, -5], atol=0.5)


def test_an_exact_name_wins_over_a_loose_match(cli, init, table):
    init(table)
    table.assign(AGE=table.bmi)[["AGE", *table.columns]].to_csv("t.csv", index=False)
    cli(SUMMARIZE)
    assert slopes(cli)["age"] == pytest.approx(0.1, abs=0.02)


def test_lists_of_answers_are_not_numbers(cli, init, table):
    answers = np.resize(["1", "1,2", "2,3", "3"], N)
    study, said = init(table.assign(symptoms=answers))
    assert "symptoms" not in columns(study)
    assert "several answers in a cell (line 3: column 'symptoms' has '1,2')" in said
    edit("[columns.age]", "[columns.symptoms]\n[columns.age]")
    assert "a list of answers, or a decimal comma" in cli(SUMMARIZE, ok=False).err


def test_rs_write_table_is_read(init, table):
    expected, _ = init(table)
    rows = [f'"{j + 1}" {r.age} {r.bmi} "{r.smoker}" {r.cost}' for j, r in table.iterrows()]
    Path("r.txt").write_text("\n".join(['"age" "bmi" "smoker" "cost"', *rows, ""]))
    assert init(None, file="r.txt")[0] == expected


def test_merged_cells_are_filled_down_or_named(cli, init, table):
    table = table.assign(ward=np.repeat(["a", "b", "c"], N // 3))
    table.set_index(["ward", table.index]).to_excel("t.xlsx")
    assert columns(init(None, file="t.xlsx")[0])["ward"] == ("a", "b", "c")
    cli(SUMMARIZE.replace("t.csv", "t.xlsx"))
    np.testing.assert_allclose(fq.load("north.json").moments.mean[:3], 1 / 3, atol=0.03)
    said = init(table.assign(ward=table.ward.mask(table.ward.duplicated())))[1]
    assert "'ward': its labels stand above empty cells, as if merged" in said


def test_a_finer_grouping_is_left_out_for_a_true_reason(init, table):
    fine = np.resize(["a1", "a2", "b1", "b2"], N)
    coarse = [level[0] for level in fine]
    said = init(table.assign(coarse=coarse, fine=fine))[1]
    assert "'fine': some of its levels follow exactly from 'coarse'; to keep it" in said
    assert (
        "'coarse': it follows exactly from 'fine'"
        in init(table.assign(fine=fine, coarse=coarse))[1]
    )


def test_a_level_that_the_draft_lacked_costs_only_its_own_site(cli, init, table, patients):
    init(table)
    cli(SUMMARIZE)
    south = patients(2, N)
    south.loc[::4, "smoker"] = "former"
    south.to_csv("south.csv", index=False)
    line = "summarize study.toml south.csv --site south --only coefficients -o south.json"
    levels = 'levels = ["no", "yes", "former"]'
    assert levels in cli(line, ok=False).err
    edit('levels = ["no", "yes"]', levels)
    cli(line)
    assert "smoker[former]" in slopes(cli, "north.json south.json")
    edit(levels, 'levels = ["yes", "no", "former"]')
    assert "another study" in cli("combine study.toml north.json -o m.json", ok=False).err


@pytest.mark.parametrize("file", ["model.json", "p.json"])
def test_new_rows_unlike_the_fitting_rows_are_named(cli, init, table, patients, file):
    init(table)
    cli(SUMMARIZE)
    cli("combine study.toml north.json -o model.json")
    cli("personalize study.toml t.csv --site north -o p.json")

    def predict(rows):
        rows.to_csv("new.csv", index=False)
        return cli(f"predict {file} new.csv -o out.csv").err

    new = patients(3, 100)
    assert predict(new) == predict(new[new.age > 65]) == predict(new[:1]) == ""
    for rows in (new, new[:1]):
        assert "'age' seems to be in other units" in predict(rows.assign(age=12 * rows.age))
        coded = rows.assign(bmi=rows.bmi.where(rows.index > 0, -999))
        assert "Column 'bmi' has -999 in 1 new rows" in predict(coded)


def test_declared_codes_and_ranges_hold_for_new_rows(cli, init, table, patients):
    init(table)
    edit("# missing_codes = [-999]", "missing_codes = [-999]")
    edit("[columns.age]", "[columns.age]\nrange = [0, 110]")
    cli("personalize study.toml t.csv --site north -o p.json")
    new = patients(3, 50)
    results = []
    for code, old in ((-999, 550), (np.nan, np.nan)):
        new.loc[:9, ["bmi", "cost"]], new.loc[20, "age"] = code, old
        new.to_csv("new.csv", index=False)
        ended = cli("predict p.json new.csv -o out.csv")
        assert ("'age' has 1 values outside the study's range" in ended.err) == (old == 550)
        results.append((ended.out, pd.read_csv("out.csv")[["lower", "upper"]].to_numpy().tolist()))
    assert results[0] == results[1]


def test_parquet_with_binary_text_and_a_date_beyond_pythons(init, table):
    import pyarrow as pa
    import pyarrow.parquet

    expected, _ = init(table)
    stored = pa.table(table.assign(smoker=[text.encode() for text in table.smoker]))
    never = pa.array([253402300799] * N, pa.timestamp("s", "Asia/Tokyo"))
    pa.parquet.write_table(stored.append_column("valid_to", never), "t.parquet")
    assert init(None, file="t.parquet")[0] == expected


def test_only_included_columns_are_drafted(cli, init, table):
    table = table.assign(ward_no=np.arange(N) % 50 + 0.0, note="pending")
    study, said = init(table, "--include SMOKER,age --include ward_no")
    assert list(columns(study)) == ["age", "smoker", "ward_no"]
    assert "'bmi', 'note': it was not included" in said
    assert tomllib.loads(Path("study.toml").read_text())["columns"].keys() == columns(study).keys()
    refused = "init t.csv --outcome cost --include"
    assert "Did you mean 'age'" in cli(f"{refused} agee", ok=False).err
    assert "both included and excluded" in cli(f"{refused} age --exclude age", ok=False).err


def test_suggested_knots_make_a_formula(cli, init, table):
    table = table.rename(columns={"age": "age at entry"})
    table.loc[::10, "bmi"] = -999
    said = init(table, "--knots 'Age at entry,bmi' --missing-code -999")[1]
    age, bmi = re.findall(r"For a model's formula: (.*)", said)
    assert age.startswith("ns(`age at entry`, knots=[")
    assert "-" not in bmi
    edit("# [models.adjusted]", f'[models.curve]\nformula = "cost ~ {age} + smoker"')
    assert age in Path("study.toml").read_text()
    assert fq.Study.load("study.toml").models[0].name == "curve"
    cli(SUMMARIZE)
    table["bmi"] = table.bmi.mask(table.bmi < 0)
    table.to_csv("t.csv", index=False)
    assert "'smoker' is none" in cli("init t.csv --outcome cost --knots smoker", ok=False).err
    table[:30].to_csv("t.csv", index=False)
    assert "too few rows" in cli("init t.csv --outcome cost --knots bmi", ok=False).err


@pytest.mark.parametrize("spell", ["{}", "Name {:x}y"])
def test_an_identifier_of_any_name_is_known_by_its_outcomes(init, table, spell):
    rng = np.random.default_rng(0)
    person = rng.permutation(N) // 3
    who = [spell.format(number) for number in rng.integers(10**5, 10**6, N)[person]]
    assert "--id" not in init(table.assign(x=who))[1]
    table = table.assign(x=who, cost=table.cost + rng.normal(0, 2, N)[person])
    assert init(table)[0].id == "x"
    assert "warning" not in init(table, "--id x")[1]


def test_a_quantity_that_explains_the_outcome_is_no_identifier(init, table):
    table["age"] = table.age.round()
    assert init(table.assign(cost=table.cost + table.age))[0].id is None
    assert init(table.assign(cost=table.age, age=table.age**2))[0].id is None


def test_other_codes_and_dates_are_flagged(init, table):
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700, N), "D")
    flagged = {
        "gp": rng.choice(rng.integers(100, 9999, 15), N),
        "icd9": rng.choice([250.0, 401.9, 410.1, 428.0], N),
        "seen": days.strftime("%y%m%d"),
        "stamp": (days - pd.Timestamp(0)).total_seconds(),
        "x": rng.choice(9 * 10**6, N, replace=False) + 10**6,
    }
    honest = {"pay": rng.choice(np.arange(30, 50) * 1000, N), "grams": rng.integers(2500, 4500, N)}
    init(table.assign(**flagged, **honest))
    sections = Path("study.toml").read_text().split("[columns.")[1:]
    assert [text.split("]")[0] for text in sections if "These may be" in text] == list(flagged)
