"""Full conformal prediction: against a refit for each candidate, and by leaving each row out."""

import os
import warnings
from copy import deepcopy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedquantile as fq
from fedquantile.conformal.fitted import predictor_state
from fedquantile.conformal.full import tails_of
from fedquantile.conformal.predictors.fixed_point import GRID
from fedquantile.tables.splits import pilot_order
from fedquantile.tables.typing import as_table

Regressor, Classifier = fq.PersonalizedConformalRegressor, fq.PersonalizedConformalClassifier


def draw(seed, n):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    return X, X[:, 0] + X[:, 1] ** 2 + np.exp(X[:, 2] / 3) * (rng.gamma(3, size=n) - 3)


def three_classes(y):
    return np.digitize(y, [0, 3])


@pytest.fixture(scope="module")
def sources():
    """For the library's predictor, for a user's, and for classes."""
    sites = {f"s{seed}": draw(seed, 120) for seed in (1, 2)}
    return {
        "own": [Regressor().summarize(X, y, site=s) for s, (X, y) in sites.items()],
        "given": [
            Regressor().summarize(X, y, site=s, predictions=X[:, 0]) for s, (X, y) in sites.items()
        ],
        "sets": [
            Classifier().summarize(X, three_classes(y), site=s) for s, (X, y) in sites.items()
        ],
    }


def refitted(prior, X, y):
    """Every row's studentised residual in a ridge regression, by the textbook's formulas."""
    rows = prior.features(as_table(X))
    F, values = (rows.steps / GRID / rows.scale).T, prior.residuals(rows, y) / rows.scale
    hat = F @ np.linalg.solve(F.T @ F + np.diag(prior.precision), F.T)
    return (values - hat @ values) / np.sqrt(1 - np.diag(hat))


@pytest.mark.parametrize(("n", "outside"), [(30, 3), (120, 11)])
def test_the_limits_are_where_a_refit_changes_its_verdict(sources, n, outside):
    (X, y), new = draw(0, n), draw(9, 4)[0]
    cp = Regressor().fit_conformalize(X, y, sources=sources["own"], site="t")
    prior, order = predictor_state(cp).predictor.prior, pilot_order(n, 0)
    shift = tails_of(outside, 0.9, prior, None).shift
    assert cp.n_calibration_ == 10 * outside - 1 and shift != 0

    def accepted(row, candidate):
        t = refitted(prior, np.vstack([X[order], row]), np.append(y[order], candidate))
        t = t[n - cp.n_calibration_ :]
        if shift is None:
            return (t <= t[-1]).sum() > outside // 2 and (t >= t[-1]).sum() > (outside + 1) // 2
        return (np.abs(t - shift) >= abs(t[-1] - shift)).sum() > outside

    for row, (low, high) in zip(new, cp.predict_interval(new)[1][:, :, 0], strict=True):
        verdicts = [
            accepted(row, end) for end in (low - 1e-5, low + 1e-5, high - 1e-5, high + 1e-5)
        ]
        assert verdicts == [False, True, True, False]


def hits_when_left_out(cp, X, y, sources=None, given=False):
    """Each calibration row changes places with the last row in turn, and is predicted."""
    n, hits = len(y) - 1, []

    def covered(rows):
        X_in, X_out, y_out = X[rows[:n]], X[rows[n:]], y[rows[n:]]
        fitting, new = ({"predictions": one[:, 0] if given else None} for one in (X_in, X_out))
        with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
            cp.fit_conformalize(X_in, y[rows[:n]], sources=sources, site="t", **fitting)
            if isinstance(cp, Regressor):
                return fq.metrics.covered(y_out, cp.predict_interval(X_out, **new)[1])[0, 0]
            return cp.predict_set(X_out)[1][0, cp.classes_ == y_out[0], 0].any()

    hits = [covered(np.arange(n + 1))]
    for j in pilot_order(n, 0)[n - cp.n_calibration_ :]:
        rows = np.arange(n + 1)
        rows[[j, n]] = n, j
        hits.append(covered(rows))
    return np.array(hits)


@pytest.mark.parametrize("kind", ["own", "given", "sets"])
@pytest.mark.parametrize("borrows", [True, False])
def test_each_row_left_out_in_turn_is_covered_exactly_rank_times(sources, kind, borrows):
    X, y = draw(3, 21)
    cp = Classifier(classes=range(3)) if kind == "sets" else Regressor()
    y = three_classes(y) if kind == "sets" else y
    hits = hits_when_left_out(cp, X, y, sources[kind] if borrows else None, kind == "given")
    assert hits.mean() == 0.9


@settings(max_examples=8)
@given(
    st.integers(0, 10**6),
    st.sampled_from([1e-9, 0.1, 1e9]),
    st.sampled_from([0, 1e6]),
    st.booleans(),
)
def test_tied_rows_and_a_lone_negative_outcome_are_covered_no_less(seed, unit, shift, given):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 2, (17, 1)) * unit
    y = unit * (shift + rng.poisson(0.5, 17)) + X[:, 0]
    y[seed % 17] -= unit * (seed % 3)
    assert hits_when_left_out(Regressor(None, 0.7), X, y, given=given).mean() >= 0.7


def test_classes_seen_once_count_as_misses():
    X, y = draw(4, 25)
    y = three_classes(y)
    y[[pilot_order(24, 0)[-1], 24]] = 7, 8
    assert hits_when_left_out(Classifier(None, 0.8), X, y).mean() >= 0.8


def test_sources_that_mislead_leave_coverage_exact(sources):
    X, y = draw(5, 21)
    assert hits_when_left_out(Regressor(None, 0.8), -X, y, sources["own"]).mean() == 0.8


@pytest.fixture
def saved(sources, tmp_path):
    cp = Regressor(None, [0.5, 0.9]).fit_conformalize(
        *draw(0, 60), sources=sources["own"], site="t"
    )
    cp.save(tmp_path / "p.json")
    return cp, tmp_path / "p.json", tmp_path / "p.json.private-rows"


def test_the_rows_are_in_a_marked_file_for_the_owner_alone(saved):
    cp, public, private = saved
    assert "HOLDS ROWS" in private.read_text()[:400]
    assert os.name == "nt" or private.stat().st_mode & 0o777 == 0o600
    with pytest.raises(fq.SummaryError, match="must stay at its site"):
        fq.load(private)
    deepcopy(cp).save(public)
    assert not private.exists()


def test_without_its_rows_a_predictor_holds_the_exact_intervals_and_little_more(saved):
    cp, public, private = saved
    new = draw(9, 2000)[0] * np.linspace(0.5, 1.5, 2000)[:, None]
    exact = cp.predict_interval(new)[1]
    np.testing.assert_array_equal(fq.load(public).predict_interval(new)[1], exact)
    private.unlink()
    alone = fq.load(public)
    wider = alone.predict_interval(new)[1]
    assert (wider[:, 0] <= exact[:, 0]).all() and (exact[:, 1] <= wider[:, 1]).all()
    assert np.median(np.diff(wider, axis=1) / np.diff(exact, axis=1)) < 1.25
    assert "slightly wider" in alone.guarantee_ and "slightly wider" not in cp.guarantee_


def test_another_predictors_rows_are_not_used(saved, sources):
    _, public, private = saved
    other = Regressor(None, [0.5, 0.9]).fit_conformalize(
        *draw(7, 60), sources=sources["own"], site="t"
    )
    other.save(public.with_name("q.json"))
    public.with_name("q.json.private-rows").replace(private)
    with pytest.warns(fq.CalibrationWarning, match="belongs to another predictor"):
        assert "slightly wider" in fq.load(public).guarantee_


def test_a_calibration_share_or_groups_keep_the_split():
    X, y = draw(0, 60)
    for arguments in ({"calibration_share": 0.5}, {"groups": np.arange(60) // 2}):
        cp = Regressor().fit_conformalize(X, y, **arguments)
        assert cp.n_fit_ + cp.n_calibration_ == 60 and "full conformal" not in cp.guarantee_
