"""What a site's answer holds, whatever the request asks."""

import numpy as np
import pytest
from fedquantile.disclosure.messages.sums import SummaryMark
from fedquantile.quantile.rounds import blur
from fedquantile.quantile.rounds.site import site_sums
from fedquantile.quantile.rounds.windows import Jitter
from msgspec.structs import replace
from scipy import integrate, optimize

import fedquantile as fq
from fedquantile.cli.live import site
from fedquantile.disclosure.describing import moments_of
from fedquantile.disclosure.messages.totals import Query
from fedquantile.disclosure.site import Site
from fedquantile.tables.rows import make_rows


def gaussian(n, columns=3):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, columns))
    return X, X.sum(axis=1) + rng.normal(size=n)


def screened(X, y, policy="default", **roles):
    return Site(make_rows(X, y, **roles), site="s", policy=policy).data


def query(data, slopes=1.0, quantile=0.5, **changes):
    fields = {
        "sites": {"s": SummaryMark.of(len(data), moments_of(data), data.policy)},
        "columns": data.table.columns,
        "quantiles": np.array([quantile]),
        "points": np.broadcast_to(slopes, (1, 1, len(data.table.columns))).astype(float),
        "window": np.zeros(1),
        "smoothed": True,
    }
    return Query(**{**fields, **changes})


@pytest.mark.parametrize("jitter", [Jitter(0.7, 0.0), Jitter(0.1, 1.0)])
def test_the_jitters_loss_and_chances_are_integrals_of_its_density(jitter):
    e = np.linspace(-8, 8, 64_001)
    density = jitter.density(e)
    for r in (-1.0, -0.2, 0.45):
        loss = integrate.trapezoid((r + e) * (0.3 - (r + e < 0)) * density, e)
        below = integrate.trapezoid((r + e < 0) * density, e)
        assert jitter.loss(np.array(r), 0.3) == pytest.approx(loss, abs=1e-6)
        assert jitter.below(np.array(r)) == pytest.approx(below, abs=1e-3)


@pytest.mark.parametrize("quantile", [1e-4, 0.025, 0.5, 0.99])
@pytest.mark.parametrize("slope", [0.0, 1.0, 1e12])
@pytest.mark.parametrize("copies", [1, 6])
def test_a_window_holds_enough_people_whatever_is_asked(monkeypatch, quantile, slope, copies):
    X, y = (a.repeat(copies, axis=0) for a in gaussian(40))
    y[:copies] = -1e6 - np.arange(copies) / 1e6  # equal ones would be taken for a code
    data = screened(X, y, fq.Policy(min_leaf=15), groups=np.arange(len(y)) // copies)
    used, smoothed = [], site._QueriedRows._smoothed

    def watched(self, r, tau, jitter, start):
        used.append((r - self.residuals.centre(r, tau, jitter, start), jitter))
        return smoothed(self, r, tau, jitter, start)

    monkeypatch.setattr(site._QueriedRows, "_smoothed", watched)
    site_sums(data, query(data, slope, quantile))
    ((r, jitter),) = used
    for values, fewest in ((jitter.density(r), 15), (jitter.below(r), 3), (jitter.below(-r), 3)):
        people = values.reshape(40, copies).sum(axis=1)
        assert people.sum() ** 2 / (people @ people) > 0.99 * fewest


def test_a_far_outcome_shows_in_no_number():
    X, y = gaussian(100)
    points = np.array([[[1.0, 1, 1]], [[0.5, 1, 2]]])
    y[0] = 1e9
    data = screened(X, y)
    sums = site_sums(data, query(data, points=points))
    assert max(np.abs(getattr(sums, f)).max() for f in ("loss", "gradient", "intercepts")) < 100


def test_someone_who_knows_the_columns_cannot_solve_the_matrix_for_the_rows_weights(monkeypatch):
    X, y = gaussian(40, 9)
    data = screened(X, y)

    def unexplained():
        """The matrix is 45 equations in the 40 rows' weights, which would give their residuals."""
        sums = site_sums(data, query(data))
        centred, upper = X - sums.near_mean, np.triu_indices(9)
        products = (centred[:, :, None] * centred[:, None, :])[:, *upper]
        return optimize.nnls(products.T, sums.near_covariance[0][upper])[1]

    assert unexplained() > 0.1
    monkeypatch.setattr(blur, "MATRIX_BLUR", 0.0)
    assert unexplained() < 1e-9


def test_the_noise_is_the_same_in_every_answer_and_in_any_order_of_the_rows():
    X, y = gaussian(60)
    order = np.random.default_rng(1).permutation(60)
    data, shuffled = screened(X, y), screened(X[order], y[order])
    one, other = (site_sums(rows, query(data)) for rows in (data, shuffled))
    np.testing.assert_allclose(one.gradient, other.gradient, rtol=1e-8)
    noise = blur.blurred(data, X - X.mean(axis=0)).y - y
    assert 0.03 < noise.std() < 0.07


def test_other_rows_and_a_looser_policy_than_the_summarys_are_refused():
    X, y = gaussian(60)
    asked = query(screened(X, y, "strict"))
    with pytest.raises(fq.PolicyError, match="stricter policy"):
        site_sums(screened(X, y), asked)
    for other in ((X[1:], y[1:]), (X + np.eye(60, 3) / 100, y), (X, 1.001 * y)):
        with pytest.raises(fq.InputError, match="not those of its summary"):
            site_sums(screened(*other, "strict"), asked)


def test_the_site_refuses_what_its_policy_forbids():
    data = screened(*gaussian(24, columns=8))
    with pytest.raises(fq.PolicyError, match="allow_unsmoothed_rounds"):
        site_sums(data, query(data, smoothed=False))
    with pytest.raises(fq.PolicyError, match="max_parameters_per_row"):
        site_sums(data, query(data))
    retyped = replace(data.table.columns[0], type="categorical", levels=("0", "1"))
    with pytest.raises(fq.PolicyError, match="does not hold"):
        site_sums(data, query(data, columns=(retyped,), points=np.ones((1, 1, 1))))
    with pytest.raises(fq.SummaryError, match="1 to 4 points"):
        query(data, points=np.ones((5, 1, 8)))


@pytest.mark.filterwarnings("ignore::fedquantile.DataWarning")
@pytest.mark.parametrize("gaps", [2, 40])
def test_the_completions_of_a_few_rows_do_not_leave(gaps):
    X, y = gaussian(200)
    X[:gaps, 0] = np.nan
    data = Site(make_rows(X, y), site="s", policy="default", missing="impute").data
    sums = site_sums(data, query(data))
    assert (sums.imputed is None) == (gaps == 2)
    assert 0.2 < sums.sign_covariance[0, 0] < 0.26
