"""Coverage by group, by class and with assurance; and whole predictive distributions."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fedquantile as fq
from fedquantile.conformal.ranks import ranks_outside, rows_needed
from fedquantile.tables.splits import pilot_order

Regressor, Classifier = fq.PersonalizedConformalRegressor, fq.PersonalizedConformalClassifier


def patients(seed, n):
    """The small ward's errors are five times the others'."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"age": rng.normal(size=n), "ward": rng.choice(["a", "b"], n, p=[0.7, 0.3])})
    return X, (X.age + np.where(X.ward == "b", 5, 1) * rng.normal(size=n)).to_numpy()


def diagnoses(seed, n, rare=0.04):
    rng = np.random.default_rng(seed)
    y = rng.choice(["ill", "rare", "well"], n, p=[0.48, rare, 0.52 - rare])
    return pd.DataFrame({"test": 3 * (y == "ill") + rng.normal(size=n)}), y


def left_out_in_turn(cp, X, y, among):
    """The last row changes places with each calibration row `among` some. Was it covered?"""
    n, hits = len(y) - 1, []

    def covered(j):
        rows = np.arange(n + 1)
        rows[[j, n]] = n, j
        with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
            cp.fit_conformalize(X.iloc[rows[:n]], y[rows[:n]])
        if isinstance(cp, Regressor):
            return fq.metrics.covered(y[[j]], cp.predict_interval(X.iloc[[j]])[1])[0, 0]
        return cp.predict_set(X.iloc[[j]])[1][0, cp.classes_ == y[j], 0][0]

    hits = [covered(n)]
    return hits + [covered(j) for j in pilot_order(n, 0)[n - cp.n_calibration_ :] if among[j]]


def test_a_group_is_covered_by_its_own_rank():
    X, y = patients(0, 61)
    X.loc[60, "ward"] = "b"
    hits = left_out_in_turn(Regressor(None, 0.7, coverage_by="Ward"), X, y, X.ward == "b")
    assert sum(hits) == np.ceil(0.7 * len(hits) - 1e-9) and len(hits) > 8


def test_a_class_is_covered_by_its_own_rank():
    X, y = diagnoses(0, 61, rare=0.25)
    y[60] = "rare"
    cp = Classifier(None, 0.7, coverage_by="class", classes=["ill", "rare", "well"])
    hits = left_out_in_turn(cp, X, y, y == "rare")
    assert sum(hits) == np.ceil(0.7 * len(hits) - 1e-9) and len(hits) > 8


@pytest.mark.parametrize("codes", [["a", "b"], [0.0, 1.0], ["a", None]], ids=str)
def test_split_conformal_by_group_is_each_groups_ranked_error(codes, tmp_path):
    X, y = patients(1, 200)
    wide, given = (X.ward == "b").to_numpy(), {"predictions": X.age}
    X["ward"] = [codes[j] for j in wide * 1]
    Regressor(method="split", coverage_by="ward").fit_conformalize(X, y, **given).save(
        tmp_path / "p"
    )
    cp = fq.load(tmp_path / "p")
    found = cp.predict_interval(X, **given)[1][:, 1, 0] - X.age
    for rows in (wide, ~wide):
        errors = np.sort(np.abs(y - X.age)[rows])
        np.testing.assert_allclose(found[rows], errors[-ranks_outside(0.9, len(errors))])
    assert cp.coverage_by == "ward" and "within each level of 'ward'" in cp.guarantee_


def test_a_small_group_gets_the_whole_range_and_the_number_needed(tmp_path):
    X, y = patients(2, 150)
    X.loc[:5, "ward"], X.loc[6, "ward"] = "annex", "Jo Bloggs"
    with pytest.warns(fq.CalibrationWarning, match=r"at least 9 .* 'annex' \(\d\)"):
        cp = Regressor(coverage_by="ward", bounds=(-99, 99)).fit_conformalize(X, y)
    with pytest.warns(fq.CalibrationWarning, match="7 rows get the whole range.* 9 calibration"):
        bounds = cp.predict_interval(X)[1][:, :, 0]
    assert (bounds[:7] == [-99, 99]).all() and (np.abs(bounds[7:]) < 99).all()
    cp.save(tmp_path / "p.json")
    assert "Bloggs" not in (tmp_path / "p.json").read_text()


def test_a_rare_class_is_warned_of_or_else_covered():
    (X, y), (new, truth) = diagnoses(1, 900), diagnoses(2, 6000)

    def coverage(cp):
        return cp.predict_set(new[truth == "rare"])[1][:, 1, 0].mean()

    with pytest.warns(fq.CalibrationWarning, match="'rare' in . of its .*coverage_by='class'"):
        assert coverage(Classifier().fit_conformalize(X, y)) < 0.2
    assert coverage(Classifier(coverage_by="class").fit_conformalize(X, y)) > 0.75
    with pytest.warns(fq.CalibrationWarning, match="at least 9 .* in every set.* 'rare'"):
        assert coverage(Classifier(coverage_by="class").fit_conformalize(X[:90], y[:90])) == 1


@pytest.mark.parametrize(("level", "assurance"), [(0.9, 0.9), (0.8, 0.99), (0.95, 0.7)])
def test_assurance_leaves_out_as_many_ranks_as_the_beta_law_allows(level, assurance):
    needed = rows_needed(level, assurance)
    assert [ranks_outside(level, n, assurance) for n in (needed - 1, needed)] == [0, 1]
    for n in (needed, 77, 400):
        m = ranks_outside(level, n, assurance)
        assert stats.beta.sf(level, n + 1 - m, m) >= assurance > stats.beta.sf(level, n - m, m + 1)


def test_the_assured_share_of_calibrations_reach_the_level():
    rng, reached = np.random.default_rng(0), []
    cp = Regressor(None, 0.8, assurance=0.8).fit(np.zeros((40, 1)), rng.normal(size=40))
    for _ in range(150):
        cp.conformalize(np.zeros((21, 1)), rng.normal(size=21))
        reached.append(np.diff(stats.norm.cdf(cp.predict_interval([[0.0]])[1][0, :, 0]))[0] >= 0.8)
    assert np.mean(reached) == pytest.approx(stats.beta.sf(0.8, 19, 3), abs=0.09)  # 0.82
    assert "assurance 0.8" in cp.guarantee_
    with pytest.warns(fq.CalibrationWarning) as said:
        cp.conformalize(np.zeros((7, 1)), rng.normal(size=7))
    replaced, few = (str(one.message) for one in said)
    assert "replaces 21" in replaced and "with assurance 0.8 needs at least 8" in few


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"coverage_by": "class"}, "fitted columns are: 'age', 'ward'"),
        ({"coverage_by": "age"}, "80 different numbers"),
        ({"coverage_by": 1}, "a column's name"),
        ({"assurance": 90}, "between 0 and 1"),
    ],
)
def test_bad_guarantees_are_refused(settings, message):
    with pytest.raises(fq.InputError, match=message):
        Regressor(**settings).fit_conformalize(*patients(0, 80))


def skewed(seed, n):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    law = stats.gamma(4, loc=x - 4 * np.exp(x / 3), scale=np.exp(x / 3))
    return x[:, None], law.rvs(random_state=rng), law


@pytest.mark.parametrize(
    ("settings", "given"),
    [({}, False), ({}, True), ({"conformity_score": "outcome"}, False)],
    ids=str,
)
def test_the_predictive_distribution_is_near_the_true_one(settings, given, tmp_path):
    (X, y, _), (new, truth, law) = skewed(0, 1200), skewed(1, 400)
    fitting, more = ({"predictions": one[:, 0] if given else None} for one in (X, new))
    Regressor(**settings).fit_conformalize(X, y, **fitting).save(tmp_path / "p.json")
    cp, wanted = fq.load(tmp_path / "p.json"), [0.97, 0.03, 0.5, 1e-6, 0.5 + 1e-15]
    quantiles = cp.predict_quantiles(new, wanted, **more)
    assert (np.diff(quantiles[:, np.argsort(wanted)]) >= 0).all()
    assert np.abs(law.cdf(quantiles.T) - np.array(wanted)[:, None]).mean(axis=1).max() < 0.05
    assert np.abs(cp.predict_cdf(new, truth, **more) - law.cdf(truth)).mean() < 0.04
    np.testing.assert_allclose(cp.predict_cdf(new, quantiles[:, 0], **more), 0.97, rtol=1e-6)


def test_centiles_keep_the_bounds_and_a_missing_outcome_has_none():
    X, y, _ = skewed(0, 100)
    cp = Regressor(bounds=(None, 9)).fit_conformalize(X, np.clip(y, 0, 9))
    quantiles = cp.predict_quantiles(X, [1e-4, 1 - 1e-9])
    assert (quantiles.min(), quantiles.max()) == (0, 9)
    np.testing.assert_array_equal(cp.predict_cdf(X[:3], [-1, np.nan, 9]), [0, np.nan, 1])
    cp.set_params(conformity_score="absolute").fit_conformalize(X, np.clip(y, 0, 9))
    with pytest.raises(fq.FedQuantileError, match="no predictive distribution"):
        cp.predict_quantiles(X, 0.5)
