"""Questions that are asked of some people only, and the study's other ways to say no."""

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.linear import unpacked

SMOKER = fq.Column("smoker", "categorical", ("no", "yes"))
CIGS = fq.Column("cigs", range=(1, 80), only_if={"smoker": ["yes"]}, otherwise=0)
EXACT = fq.Policy(allow_order_statistics=True)
STUDY = fq.Study(outcome="y", columns=[SMOKER, CIGS], quantiles=[0.5])


def smokers(n=1500, seed=0):
    """The slopes are 2 for smoking at all, and 0.5 for each cigarette."""
    rng = np.random.default_rng(seed)
    smokes = rng.random(n) < 0.4
    cigs = np.where(smokes, rng.integers(1, 30, n), np.nan)
    y = 20 + 2 * smokes + 0.5 * np.nan_to_num(cigs) + rng.normal(size=n)
    return pd.DataFrame({"smoker": np.where(smokes, "yes", "no"), "cigs": cigs, "y": y})


def test_those_not_asked_have_the_stated_value_in_the_fit_and_in_new_rows():
    d = smokers()
    model = fq.QuantileRegressor(study=STUDY).fit(d, d.y)
    assert model.n_rows_ == len(d)
    assert model.coef_ == pytest.approx([2, 0.5], abs=0.25)
    one = pd.DataFrame({"smoker": ["no"], "cigs": [np.nan]})
    assert model.predict(one) == pytest.approx([20], abs=0.15)


def test_a_model_need_not_use_the_column_that_says_who_was_asked():
    d = smokers()
    model = fq.QuantileRegressor(study=STUDY, formula="cigs").fit(d, d.y)
    filled = fq.QuantileRegressor().fit(d[["cigs"]].fillna(0), d.y)
    assert model.predict(d) == pytest.approx(filled.predict(d[["cigs"]].fillna(0)))


def test_files_and_frames_give_the_summary_of_the_filled_table(tmp_path):
    d = smokers()
    d.to_csv(tmp_path / "a.csv", index=False)
    for table in (d, d.fillna(0), tmp_path / "a.csv"):
        summary = fq.summarize(STUDY, table, site="a", only="coefficients")
        assert summary == fq.summarize(STUDY, d.fillna(0), site="a", only="coefficients")
        assert summary.moments.mean[-1] == pytest.approx(d.cigs.fillna(0).mean(), abs=0.2)


def test_a_predictor_reads_new_rows_in_the_same_way():
    d = smokers(400)
    X = d[["smoker", "cigs"]]
    cp = fq.PersonalizedConformalRegressor(study=STUDY).fit_conformalize(X, d.y)
    assert cp.predict(X) == pytest.approx(cp.predict(X.fillna(0)))


def test_conditions_chain_in_any_order_and_may_give_a_level():
    rng = np.random.default_rng(1)
    age = rng.integers(8, 70, 2000)
    smokes = (age >= 16) & (rng.random(2000) < 0.5)
    d = pd.DataFrame(
        {
            "age": age,
            "smoker": pd.Series(np.where(smokes, "yes", "no")).where(age >= 16),
            "cigs": np.where(smokes, rng.integers(1, 30, 2000), np.nan),
        }
    )
    adults = fq.Column(
        "smoker", "categorical", ("no", "yes"), only_if={"Age": [16, np.inf]}, otherwise=False
    )
    study = fq.Study(outcome="y", columns=[CIGS, adults, fq.Column("age")])
    y = 2 * smokes + rng.normal(size=2000)
    model = fq.QuantileRegressor(study=study).fit(d, y)
    assert model.n_rows_ == 2000
    assert model.coef_ == pytest.approx([0, 2, 0], abs=0.3)


def test_a_site_that_cannot_tell_who_was_asked_does_not_hold_the_column():
    study = fq.Study(outcome="y", columns=[SMOKER, CIGS, fq.Column("x")])
    d = smokers().assign(x=np.random.default_rng(2).normal(size=1500))
    with pytest.warns(fq.DataWarning, match="not known who was asked"):
        summary = fq.summarize(study, d.drop(columns="smoker"), site="a")
    assert [column.name for column in summary.columns] == ["x"]
    summary = fq.summarize(study, d.assign(cigs=np.nan), site="a")
    assert [column.name for column in summary.columns] == ["smoker", "x"]


def test_a_stray_answer_is_kept_but_a_condition_the_wrong_way_round_is_refused():
    d = smokers()
    d.loc[d.index[d.smoker == "no"][:3], "cigs"] = 10
    mean = fq.summarize(STUDY, d, site="a", policy=EXACT).moments.mean[-1]
    assert mean == pytest.approx(d.cigs.fillna(0).mean(), abs=0.006)
    d["smoker"] = d.smoker.map({"yes": "no", "no": "yes"})
    with pytest.raises(fq.InputError, match="Correct only_if"):
        fq.summarize(STUDY, d, site="a")


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"only_if": {"smoker": "yes"}}, "need each other"),
        ({"otherwise": 0}, "need each other"),
        ({"only_if": {"smoker": "yes"}, "otherwise": "none"}, "must be a number"),
        ({"only_if": {"smokes": "yes"}, "otherwise": 0}, "only_if names 'smokes'"),
        ({"only_if": {"smoker": "daily"}, "otherwise": 0}, "only_if must list levels"),
        ({"only_if": {"cigs": [1, 5]}, "otherwise": 0}, "circle"),
    ],
)
def test_a_faulty_condition_is_refused(settings, fault):
    with pytest.raises(fq.InputError, match=fault):
        fq.Study(outcome="y", columns=[SMOKER, fq.Column("cigs", **settings)])


def test_the_settings_survive_a_file_and_only_the_condition_changes_the_fingerprint(tmp_path):
    pack = fq.Column("pack", "categorical", ("0", "1"), only_if={"cigs": [20, np.inf]}, otherwise=0)
    plain = fq.Study(outcome="y", columns=[SMOKER, CIGS, pack])
    study = fq.Study(outcome="y", columns=plain.columns, id=False, event=False, units_agree=True)
    study.save(tmp_path / "study.toml")
    assert fq.Study.load(tmp_path / "study.toml") == study
    assert study.fingerprint == plain.fingerprint
    without = [SMOKER, fq.Column("cigs", range=(1, 80)), pack]
    assert fq.Study(outcome="y", columns=without).fingerprint != study.fingerprint
    with pytest.raises(fq.InputError, match="a column's name, or false"):
        fq.Study(outcome="y", columns=[SMOKER], id=True)


@pytest.mark.filterwarnings("ignore::fedquantile.DataWarning")
@pytest.mark.parametrize("both", [False, True])
def test_an_empty_cell_of_someone_who_was_asked_is_imputed_from_others_who_were(both):
    d = smokers(4000)
    lost = np.random.default_rng(3).random(len(d)) < 0.3
    gappy = d.assign(cigs=d.cigs.mask(lost), smoker=d.smoker.mask(lost & both))
    summary = fq.summarize(STUDY, gappy, site="a", policy=EXACT)
    share, mean = summary.moments.mean[1:]
    assert share == pytest.approx((d.smoker == "yes").mean(), abs=0.01)
    assert mean == pytest.approx(d.cigs.fillna(0).mean(), abs=0.1)
    # This holds only if no non-smoker was given any cigarettes.
    part = summary.models["main"]
    assert unpacked(part.covariance)[1, 2] == pytest.approx(part.mean[2] * (1 - part.mean[1]))
    model = fq.FederatedQuantileRegressor(study=STUDY).combine([summary])
    assert model.coef_.ravel() == pytest.approx([2, 0.5], abs=0.25)
