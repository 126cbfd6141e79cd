from functools import partial

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.data.design import union_columns
from fedquantile.data.rows import make_rows
from fedquantile.quantile.rounds import site as rounds_site
from fedquantile.quantile.rounds.server import fit_in_rounds
from fedquantile.quantile.rounds.site import SUMS_STEPS, site_step
from fedquantile.quantile.solver.exact import solve
from fedquantile.release.door import Door
from fedquantile.release.federation import LocalFederation
from fedquantile.release.messages.sums import SumsRequest

OPEN = fq.Policy(allow_unsmoothed_rounds=True)
QUANTILES = (0.2, 0.5)


def study(sites, rows, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    site = np.arange(sites * rows) // rows
    X = rng.normal(size=(len(site), columns)) + rng.normal(size=(sites, 1))[site]
    return X, X.sum(axis=1) + rng.normal(size=sites)[site] + rng.normal(size=len(site)), site


def screened(X, y, site, policy=OPEN, **extras):
    return {
        f"s{k}": Door(
            make_rows(X[site == k], y[site == k], **{n: v[site == k] for n, v in extras.items()}),
            site=f"s{k}",
            policy=policy,
        )
        for k in np.unique(site)
    }


def run(data, start, smoothed=True, federation=LocalFederation, quantiles=QUANTILES, **options):
    return fit_in_rounds(
        federation({name: partial(door.answer, SUMS_STEPS) for name, door in data.items()}),
        {name: len(door.data) for name, door in data.items()},
        union_columns({name: door.data.table.columns for name, door in data.items()}),
        quantiles,
        np.tile(start, (len(quantiles), 1)),
        smoothed=smoothed,
        **options,
    )


def pooled(X, y, site, weights=None):
    dummies = site[:, None] == np.unique(site)[1:]
    return solve(np.column_stack([X, dummies]), y, QUANTILES, weights)


def errors(fit):
    return np.sqrt(fit.covariance.diagonal()).reshape(len(fit.slopes), -1)


def request(data, **changes):
    fields = {
        "columns": data.table.columns,
        "quantiles": np.array([0.5]),
        "slopes": np.ones((1, len(data.table.columns))),
        "window": np.zeros(1),
        "smoothed": True,
        "with_matrices": True,
        "with_intercepts": True,
    }
    return SumsRequest(**{**fields, **changes})


@pytest.mark.parametrize(("smoothed", "excess", "apart"), [(True, 3e-3, 1.5), (False, 3e-4, 0.5)])
def test_the_rounds_reach_the_pooled_fit_with_site_intercepts(smoothed, excess, apart):
    X, y, site = study(30, 40)
    fit, best = run(screened(X, y, site), [1.3, 0.7, 1.0], smoothed), pooled(X, y, site)
    residuals = y - fit.slopes @ X.T - fit.site_intercepts[site].T
    losses = (residuals * (np.array(QUANTILES)[:, None] - (residuals < 0))).mean(axis=1)
    assert fit.rounds <= 7
    assert (losses / best.loss - 1 < excess).all()
    assert (np.abs(fit.slopes - best.coef[:, :3]) < apart * errors(fit)[:, 1:]).all()


@pytest.mark.parametrize("smoothed", [True, False])
def test_standard_errors_tend_to_the_known_ones(smoothed):
    X, y, site = study(4, 5000)
    fit = run(screened(X + 10, y, site), [1.0, 1, 1], smoothed)
    known = np.array([0.4 / 0.28, 0.5 / 0.3989]) / np.sqrt(len(y))
    lever = np.sqrt(1 + np.square((X + 10).mean(axis=0)).sum())
    np.testing.assert_allclose(errors(fit), np.outer(known, [lever, 1, 1, 1]), rtol=0.12)
    assert fit.covariance[1, 5] / errors(fit)[:, 1].prod() == pytest.approx(0.5, abs=0.05)


def test_units_only_rescale_the_fit():
    X, y, site = study(4, 60)
    scales = np.array([1e-6, 1, 1e9])
    plain = run(screened(X, y, site), np.ones(3))
    other = run(screened(X * scales + [0, 1e6, 0], 1e9 * y, site), 1e9 / scales)
    np.testing.assert_allclose(other.slopes * scales / 1e9, plain.slopes, rtol=1e-6)
    np.testing.assert_allclose(errors(other)[:, 1:] * scales / 1e9, errors(plain)[:, 1:], rtol=1e-6)


def test_a_site_may_lack_a_level_but_not_a_column():
    X, y, site = study(4, 200, columns=1)
    arm = np.where(site == 0, 1 + np.arange(800) % 2, np.arange(800) % 3)
    frame = pd.DataFrame({"x": X[:, 0], "arm": np.array(list("abc"))[arm]})
    fit = run(screened(frame, y + arm, site), [1.0, 1, 2], smoothed=False)
    best = pooled(np.column_stack([X, arm == 1, arm == 2]), y + arm, site)
    assert (np.abs(fit.slopes - best.coef[:, :3]) < 0.5 * errors(fit)[:, 1:]).all()
    with pytest.raises(fq.PolicyError, match=r"'s2' does not hold.*'x'"):
        run(screened(frame.assign(x=frame.x.where(site != 2)), y, site), [1.0, 1, 2])


def test_a_site_level_column_is_named():
    X, y, site = study(3, 40)
    X[:, 1] = site / 3
    with pytest.raises(fq.NotIdentifiedError, match="'x1' are constant or collinear"):
        run(screened(X, y, site), np.ones(3))


def test_weights_and_groups_are_honoured_with_many_sites_and_refused_with_few():
    X, y, site = study(24, 60, columns=1)
    weights = np.where(X[:, 0] * (y - X[:, 0]) > 0, 300.0, 100.0)
    fit = run(screened(X, y, site, sample_weight=weights), [1.0], smoothed=False)
    weighted, plain = (pooled(X, y, site, w).coef[:, :1] for w in (weights, None))
    assert (np.abs(fit.slopes - weighted) < 0.2 * np.abs(fit.slopes - plain)).all()

    single = run(screened(X, y, site), [1.0])
    copies = [a.repeat(4, axis=0) for a in (X, y, site, np.arange(len(y)))]
    grouped = run(screened(*copies[:3], groups=copies[3]), [1.0])
    assert "clustered in 24 sites" in grouped.standard_errors and grouped.df == 23
    np.testing.assert_allclose(errors(grouped)[:, 1], errors(single)[:, 1], rtol=0.4)
    with pytest.raises(fq.InputError, match="needs 20 sites; there are 3"):
        run(screened(X[:180], y[:180], site[:180], sample_weight=weights[:180]), [1.0])


class Flaky(LocalFederation):
    def __init__(self, sites, gone):
        super().__init__(sites)
        self.gone = gone

    def ask(self, request, reply, sites=None):
        alive = [site for site in sites if self.rounds == 0 or site not in self.gone]
        return super().ask(request, reply, alive)


def test_a_site_that_drops_out_is_named_and_left_out():
    data = screened(*study(5, 80))
    with pytest.warns(fq.SourceWarning, match="'s1' dropped out"):
        fit = run(data, np.ones(3), federation=partial(Flaky, gone={"s1"}))
    rest = run({name: rows for name, rows in data.items() if name != "s1"}, np.ones(3))
    assert fit.sites == rest.sites
    assert (np.abs(fit.slopes - rest.slopes) < 0.2 * errors(rest)[:, 1:]).all()
    with pytest.raises(fq.NotIdentifiedError, match="None of the sites"):
        run(data, np.ones(3), federation=partial(Flaky, gone=set(data)))


def test_too_few_rounds_and_too_thin_tails_are_reported():
    data = screened(*study(5, 40))
    with pytest.warns(fq.InferenceWarning, match="still moving"):
        run(data, [4.0, -3, 0], rounds=2)
    with pytest.warns(fq.InferenceWarning, match="fewer than 2 rows beyond"):
        run(data, np.ones(3), quantiles=[0.04])


def test_unsmoothed_rounds_need_each_sites_consent():
    data = screened(*study(1, 40), policy=fq.Policy())["s0"].data
    with pytest.raises(fq.PolicyError, match="allow_unsmoothed_rounds"):
        site_step(data, request(data, smoothed=False))


@pytest.mark.parametrize("quantile", [1e-4, 0.025, 0.5, 0.99])
@pytest.mark.parametrize("slope", [0.0, 1.0, 1e12])
def test_the_site_keeps_its_window_wide_whatever_is_asked(monkeypatch, quantile, slope):
    X, y, site = study(1, 40)
    y[0] = -1e6
    data = screened(X, y, site, policy=fq.Policy(min_leaf=15))["s0"].data
    used, density = [], rounds_site._density
    monkeypatch.setattr(rounds_site, "_density", lambda w: used.append(w) or density(w))
    asked = request(data, quantiles=np.array([quantile]), slopes=np.full((1, 3), slope))
    assert abs(site_step(data, asked).intercepts[0]) < 100 * (1 + slope)
    kernel, scores = used[0].kernel, used[0].scores
    assert kernel.sum() ** 2 / (kernel @ kernel) >= 15
    below = quantile - scores if quantile <= 0.5 else 1 - quantile + scores
    assert below.sum() ** 2 / (below @ below) > 2.9


def test_an_intercept_is_no_single_rows_value():
    X, _, site = study(1, 41)
    data = screened(X, 2.0 ** np.arange(41), site, policy=fq.Policy())["s0"].data
    level = site_step(data, request(data, slopes=np.zeros((1, 3)))).intercepts[0]
    assert 2**20 * 1.05 < level < 2**21


def test_the_site_refuses_a_retyped_column_and_too_many_coefficients():
    X, y, site = study(1, 24, columns=8)
    data = screened(X, y, site)["s0"].data
    with pytest.raises(fq.PolicyError, match="max_parameters_per_row"):
        site_step(data, request(data))
    retyped = replace(data.table.columns[0], type="categorical", levels=("0", "1"))
    with pytest.raises(fq.PolicyError, match="does not hold"):
        site_step(data, request(data, columns=(retyped,), slopes=np.ones((1, 1))))
