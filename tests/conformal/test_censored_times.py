"""Bounds on times that may be censored."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedquantile as fq
from fedquantile.conformal.censored import CensoringModel, Times, time_coverage
from fedquantile.errors import StepError
from fedquantile.tables.typing import as_table


def patients(seed, n, censoring="columns"):
    """The columns, observed times, events and true times. About half are censored."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"risk": rng.normal(size=n), "ward": rng.choice(["a", "b"], n)})
    noise = rng.exponential(size=n)
    times = noise * np.exp(-X.risk.to_numpy())
    limits = rng.exponential(size=n) * np.exp(-0.5 * X.risk.to_numpy())
    if censoring == "informative":
        limits = np.where(noise < 0.5, times * rng.uniform(0.8, 1, n), np.inf)
    if censoring == "fixed":
        times, limits = np.exp(-X.risk.to_numpy()) * noise**0.2, np.ones(n)
    return X, np.minimum(times, limits), times <= limits, times


def fitted(rows, **settings):
    X, y, event, _ = rows
    return fq.PersonalizedConformalRegressor(**settings).fit_conformalize(X, y, event=event)


def tried(cp, rows):
    lower, upper = cp.predict_interval(rows[0])[1][:, :, 0].T
    return lower, upper, (lower <= rows[3]) & (rows[3] <= upper)


def higher(one, other):
    """Both may be at zero."""
    return (one >= other).all() and (one > other).mean() > 0.8


@given(
    values=st.permutations(range(30)),
    kinds=st.lists(
        st.sampled_from(["event", "censored", "no upper bound"]), min_size=30, max_size=30
    ),
    share=st.sampled_from([0, 0.3, 1]),
)
def test_whichever_row_is_the_new_one_few_enough_may_be_missed(values, kinds, share):
    lows, kinds, missed = np.array(values, float), np.array(kinds), 0
    highs = np.select([kinds == "event", kinds == "censored"], [lows, np.inf], -np.inf)
    for j in range(30):
        others = np.delete(lows, j), np.delete(highs, j), np.arange(29)
        low, high = Times(horizon=np.zeros(1), share=share, censored=True).ends(*others, 0.7, None)
        missed += lows[j] < low or highs[j] > high
    assert missed <= 9 and (share or missed == 9)


@pytest.mark.parametrize(("censoring", "most"), [("columns", 0.97), ("informative", 0.93)])
def test_the_default_holds_the_true_time_whatever_the_censoring(censoring, most):
    cp = fitted(patients(0, 4000, censoring))
    lower, upper, held = tried(cp, patients(1, 4000, censoring))
    assert 0.885 < held.mean() < most and lower.min() >= 0 and np.isinf(upper).all()
    assert "finite-sample" in cp.guarantee_ and "nothing about the censoring" in cp.guarantee_


def test_independent_censoring_gives_higher_bounds_at_the_level_and_says_so(tmp_path):
    rows, new = patients(0, 4000), patients(1, 4000)
    fitted(rows, censoring="independent").save(tmp_path / "cp.json")
    cp = fq.load(tmp_path / "cp.json")
    lower, _, held = tried(cp, new)
    assert 0.88 < held.mean() < 0.92
    assert np.median(lower) > 1.5 * np.median(tried(fitted(rows), new)[0])
    assert "large-sample" in cp.guarantee_ and cp.censoring == "independent"


def test_rows_that_are_followed_to_their_event_get_an_upper_bound():
    new = patients(1, 4000, "fixed")
    _, upper, held = tried(fitted(patients(0, 3000, "fixed")), new)
    bounded = np.isfinite(upper)
    assert bounded[new[0].risk > 1].all() and not bounded[new[0].risk < -0.5].any()
    assert 0.88 < held.mean() < 0.96 and np.mean(new[3] > upper) < 0.05


def test_without_censoring_the_intervals_are_the_ordinary_ones():
    X, _, _, times = patients(0, 100)
    plain = fq.PersonalizedConformalRegressor().fit_conformalize(X, times)
    same = fitted((X, times, np.ones(100), times))
    np.testing.assert_array_equal(same.predict_interval(X)[1], plain.predict_interval(X)[1])


def test_a_small_target_borrows():
    cp, (X, y, event, _) = fq.PersonalizedConformalRegressor(), patients(0, 60, "fixed")
    other = patients(1, 600, "fixed")
    source = cp.summarize(other[0], other[1], event=other[2], site="south")
    cp.fit_conformalize(X, y, event=event, sources=[source], site="north")
    assert cp.source_weights_.predictor_weight[0] > 0.3
    with pytest.raises(fq.InputError, match="'south' is a time to an event"):
        cp.fit_conformalize(X, y, sources=[source], site="north")


def test_levels_groups_and_assurance_are_honoured():
    X, y, event, _ = rows = patients(0, 900)
    lower = fitted(rows, confidence_level=[0.8, 0.95]).predict_interval(X)[1][:, 0]
    assert higher(*lower.T)
    cp = fq.PersonalizedConformalRegressor().fit(X[:400], y[:400], event=event[:400])

    def lowest(groups=None, **settings):
        cp.set_params(**{"assurance": None, "coverage_by": None} | settings)
        cp.conformalize(X[400:], y[400:], event=event[400:], groups=groups)
        return cp.predict_interval(X)[1][:, 0, 0]

    plain = lowest()
    assert higher(plain, lowest(assurance=0.99))
    by_ward = pd.Series(lowest(coverage_by="ward") <= y)[400:].groupby(X.ward).mean()
    assert by_ward.between(0.9, 0.91).all()
    cp.fit(X[:400], y[:400], event=event[:400], groups=np.arange(400))
    assert higher(plain, lowest(groups=400 + np.arange(500) // 50))


def test_what_would_ignore_the_censoring_is_refused():
    X, y, event, _ = rows = patients(0, 100)
    cp = fitted(rows)
    for call in (
        cp.predict,
        lambda X: cp.predict_quantiles(X, 0.5),
        lambda X: cp.predict_cdf(X, y),
    ):
        with pytest.raises(StepError, match="Censored times have bounds"):
            call(X)
    with pytest.raises(fq.InputError, match="both fit and conformalize"):
        cp.conformalize(X, y)
    with pytest.raises(fq.InputError, match="'signed'"):
        fitted(rows, conformity_score="absolute")
    with pytest.raises(fq.InputError, match="Give event="):
        fq.PersonalizedConformalRegressor(censoring="independent").fit(X, y)
    with pytest.raises(fq.InputError, match="no censored times"):
        fq.PersonalizedConformalClassifier().fit(X, y > 1, event=event)


@pytest.mark.parametrize("upper", [np.inf, 1.0])
def test_coverage_is_bracketed_and_estimated_from_censored_rows(upper):
    X, y, event, times = patients(0, 20_000)
    limits = np.exp(-X.risk.to_numpy()) * [[0.3], [upper]]
    found = time_coverage(CensoringModel(as_table(X), y, event), y, event, *limits)
    held = (limits[0] <= times) & (times <= limits[1])
    assert (found.surely <= held).all() and (held <= found.possibly).all()
    assert found.possibly.mean() - held.mean() > 0.03
    assert found.estimate == pytest.approx(held.mean(), abs=0.012)
    beyond = time_coverage(CensoringModel(as_table(X), y, event), y, event, *(limits + 1e3))
    assert np.isnan(beyond.estimate)
