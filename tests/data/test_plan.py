import math

import pytest

import fedquantile as fq
from fedquantile.errors import InputError

STUDY = """
outcome = "cost"
[columns.age]
[columns.arm]
type = "categorical"
levels = ["a", "b"]
[columns.ward]
type = "categorical"
levels = [1, 2, 3]
[models.crude]
formula = "arm"
exposure = "ARM"
[models."older, two wards"]
formula = "log(Stay) ~ arm * ns(age, knots=[70], boundary=[65, 90])"
where = { ward = [3, 1], Age = [65, inf] }
quantiles = 0.9
[models.everything]
"""


def study_of(tmp_path, old="", new=""):
    (tmp_path / "study.toml").write_text(STUDY.replace(old, new))
    return fq.Study.load(tmp_path / "study.toml")


def test_a_plan_is_read_and_written_back(tmp_path):
    study = study_of(tmp_path)
    assert [model.name for model in study.models] == ["crude", "older, two wards", "everything"]
    assert study.models[1].where == {"ward": ("1", "3"), "age": (65, None)}
    assert (study.exposures, study.names[-1]) == (("arm",), "Stay")
    study.save(tmp_path / "again.toml")
    assert fq.Study.load(tmp_path / "again.toml") == study


def test_python_gives_the_same_plan(tmp_path):
    study = study_of(tmp_path)
    older = {"where": {"age": (65, math.inf), "ward": ["1", 3]}, "quantiles": [0.9]}
    models = {
        "everything": {},
        "crude": {"formula": "COST~Arm", "exposure": "arm"},
        "older, two wards": {"formula": study.models[1].formula.lower(), **older},
    }
    same = fq.Study(outcome="cost", columns=study.columns, models=models)
    assert same.fingerprint == study.fingerprint


@pytest.mark.parametrize(
    "change",
    [("[70]", "[71]"), ("65, inf", "-inf, 65"), ("3, 1", "3"), ("0.9", "0.8"), ("log", "sqrt")],
)
def test_any_change_of_meaning_changes_the_fingerprint(tmp_path, change):
    assert study_of(tmp_path, *change).fingerprint != study_of(tmp_path).fingerprint


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('= "arm"', '= "arm + bmi"', "Model 'crude'.*'bmi', which the study lacks"),
        ('= "arm"', '= "system(arm)"', "Model 'crude'.*'system' is not allowed"),
        ('"ARM"', '"age"', "exposure 'age'"),
        ("[3, 1]", "[4]", "levels of 'ward'"),
        ("[65, inf]", "[65, 18]", "range of 'age'"),
        ("[65, inf]", '["old"]', "range of 'age'"),
        ("Age =", "sex =", "where names 'sex'"),
        ("log(Stay)", "ward", "must be numeric"),
        ('formula = "arm"', 'formula = "age ~ arm"\nwhere = {age = [1, 2]}', "on the outcome"),
        ("quantiles", "quantile", "unknown field `quantile`"),
        ("0.9", "90.0", "between 0 and 1"),
    ],
)
def test_a_faulty_model_is_refused(tmp_path, old, new, fault):
    with pytest.raises(InputError, match=fault):
        study_of(tmp_path, old, new)
