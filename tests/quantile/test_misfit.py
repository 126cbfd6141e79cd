"""Sites that differ: against the pooled fit, metafor's output and known laws."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri

import fedquantile as fq
from fedquantile.quantile.between_sites import meta_analysis
from fedquantile.quantile.combined import model_state
from tests.quantile.federations import SLOPES, Rows, fitted, noted, rows, z_scores

METAFOR = json.loads((Path(__file__).parent / "metafor" / "expected.json").read_text())


def warnings_of(model):
    return [n.text for n in model_state(model).notes if n.warning == "HeterogeneityWarning"]


def distance(model, data):
    """From the pooled fit, in its standard errors."""
    pooled = fq.QuantileRegressor(0.5).fit(data.X.assign(site=data.sites), data.y)
    return np.abs(model.coef_ - pooled.coef_[:4]) / pooled.coef_table().std_error[1:5].to_numpy()


@pytest.mark.parametrize(("sizes", "most"), [((400, 400, 400), 4), ((100, 900, 900, 900), 1.5)])
@pytest.mark.parametrize("blur", [0, 1e-6])
def test_a_site_with_mostly_zeros_neither_takes_over_nor_gets_another_blamed(sizes, most, blur):
    data, rng = rows(0, sizes, noise=2), np.random.default_rng(1)
    zeros = (data.sites == "s0") & (rng.random(len(data.y)) < 0.73)
    data.y[zeros] = blur * rng.normal(size=zeros.sum())
    model = fitted(data, method="one-shot")
    assert distance(model, data).max() < most
    (warning,) = warnings_of(model)
    assert re.search(r"site 's0' has \d+% of it, and the others agree", warning)
    assert model.lack_of_fit(by_site=True).share.idxmax() == 0
    assert noted(model, "Sealed totals are advised")


def test_a_spike_without_its_column_does_not_take_over_either():
    data = rows(0, (100, 900, 900), lacks=["a"])
    data.y[:80] = 0
    np.testing.assert_allclose(fitted(data).coef_, SLOPES, atol=0.15)


def test_unequal_slopes_and_noise_give_the_pooled_fit_and_honest_errors():
    found, nulls = [], []
    for seed in range(12):
        data = rows(seed, [300] * 6, noise=0)
        scale = np.repeat([0.5, 0.7, 1, 1.5, 2, 3], 300)
        noise = np.random.default_rng([seed, 1]).normal(size=1800)
        data = data._replace(y=scale * (data.X.a.to_numpy() / 2 + noise))
        model = fitted(data)
        found.append(distance(model, data)[0])
        nulls.append(model.coef_[1:] / model.coef_table().std_error[2:])
    assert np.median(found) < 0.7
    assert 0.7 < np.std(nulls) < 1.2


def test_sites_that_agree_keep_the_best_weights_and_need_no_other_exchange():
    data = rows(0, [400] * 4, noise=np.repeat([1, 1, 4, 4], 400))
    model = fitted(data)
    assert "misfit" not in model.standard_errors_
    assert noted(model, "One round is enough")
    assert noted(model, "The Intercept is their mean, weighted by rows, over the 4 sites")
    assert not any("round is enough" in note for note in fitted(data, method="iterative").notes_)


def test_small_sites_and_thin_levels_call_for_another_exchange():
    thin = rows(0, [200] * 4)
    thin.X["ward"] = np.where(np.arange(800) % 40, "usual", "z")
    for data, quantile, reason in (
        (rows(0, [30] * 4), 0.9, "too small for their own fits"),
        (rows(0, [250] * 12), 0.97, "too small for their own fits"),
        (thin, 0.9, "too few people in part of 'ward'"),
    ):
        assert noted(fitted(data, quantile, method="one-shot"), reason)
        assert "sealed totals" in fitted(data, quantile).standard_errors_


def test_a_whole_number_outcome_gives_the_jittered_fit_with_honest_errors():
    many = rows(99, [100_000])
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 100_000)
    truth = fq.QuantileRegressor(0.75).fit(many.X, np.round(many.y / 4) + noise).coef_
    each = (rows(seed, [300] * 3) for seed in range(20))
    scores = [z_scores(fitted(one._replace(y=np.round(one.y / 4)), 0.75), truth) for one in each]
    assert 0.75 < np.sqrt(np.mean(np.square(scores))) < 1.25


def test_an_outcome_that_is_heaped_on_tens_has_honest_errors():
    scores = []
    for rng in map(np.random.default_rng, range(15)):
        y, X = rng.normal(160, 25, 3000), pd.DataFrame(rng.integers(2, size=(3000, 2)))
        y = np.where(rng.random(3000) < 0.8, y.round(-1), y.round())
        scores.append(z_scores(fitted(Rows(X, y, np.arange(3000) % 2), [0.1, 0.5, 0.9]), 0))
    assert 0.75 < np.std(scores) < 1.2


@pytest.mark.parametrize(("size", "warned"), [(20, False), (1500, True)])
def test_unlike_columns_matter_only_as_far_as_a_site_that_lacks_some_counts(size, warned):
    data = rows(0, [size] + [300] * 8, lacks=["cd"])
    data.X.loc[data.sites == "s1", "a"] *= 2
    data = data._replace(y=data.y + (data.sites == "s1") * data.X.a.to_numpy() / 2)
    assert any("spreads or correlations" in text for text in warnings_of(fitted(data))) == warned


def test_one_small_site_with_other_slopes_is_named_without_alarm():
    data = rows(0, [25] + [400] * 8)
    data.y[:25] += 3 * data.X.a[:25]
    model = fitted(data)
    assert noted(model, "site 's0' has")
    assert not warnings_of(model)


@pytest.mark.parametrize("case", METAFOR)
def test_the_meta_analysis_is_metafors(case):
    values, errors = np.array([[*case["values"], 0], [*case["errors"], np.inf]])[..., None]
    found = meta_analysis(values, errors, 0.95)
    for name, expected in case["metafor"].items():
        assert getattr(found, name)[0] == pytest.approx(expected, rel=1e-4, abs=1e-4), name


def test_heterogeneity_finds_the_one_slope_that_differs_where_sites_lack_columns():
    data = rows(0, [300] * 16, lacks=["d"] * 6)
    own = 0.5 * ndtri(np.random.default_rng(0).permutation(np.arange(0.5, 16) / 16))
    model = fitted(data._replace(y=data.y + np.repeat(own, 300) * data.X.a.to_numpy()))
    table = model.heterogeneity().set_index("term")
    assert table.sites.tolist() == [16, 16, 16, 10]
    assert table.spread["a"] == pytest.approx(0.5, abs=0.1)
    assert table.i_squared["a"] > 0.9
    assert table.spread["c"] < 0.15  # though its own slope is 1.2 greater where d is missing
    assert table.new_site_lower["a"] < 1 + own.min() < 1 + own.max() < table.new_site_upper["a"]


def test_heterogeneity_is_unknown_for_too_few_sites():
    one, two = (fitted(rows(0, [100] * count)).heterogeneity() for count in (1, 2))
    assert one[["spread", "i_squared", "p_value"]].isna().all().all()
    assert two.spread.notna().all()
    assert two.new_site_lower.isna().all()
    with pytest.raises(fq.InputError, match="confidence_level"):
        fitted(rows(0)).heterogeneity(95)


def uneven(seed, slope, size=1500, whole=0, growth=0.5):
    """The noise grows with the first column, and all but `whole` sites lack one of the others."""
    rng, sites = np.random.default_rng(seed), np.repeat(np.arange(6), size)
    X = np.column_stack([rng.uniform(-1, 1, len(sites)), rng.normal(size=(len(sites), 3))])
    y = slope * X.sum(axis=1) + (1 + growth * X[:, 0]) * rng.normal(size=len(sites))
    lacking = np.flatnonzero(sites >= whole)
    X[lacking, 1 + sites[lacking] % 3] = np.nan
    return Rows(pd.DataFrame(X), y, sites)


@pytest.mark.parametrize("slope", [1, 1.7])
def test_differences_between_quantiles_survive_missing_columns(slope):
    models = [fitted(uneven(seed, slope), [0.1, 0.9]) for seed in range(6)]
    assert all(noted(model, "The rest is restored") for model in models)
    slopes = np.mean([np.diff(model.coef_[:, 0]) for model in models]) / ndtri(0.9)
    intercepts = np.mean([np.diff(model.intercept_) for model in models]) / 2 / ndtri(0.9)
    assert 0.85 < slopes < 1.15
    assert 0.9 < intercepts < 1.1


def test_a_site_keeps_its_own_differences_and_a_whole_one_has_the_models():
    data = uneven(0, 1.5, whole=1)
    model = fitted(data, [0.1, 0.5, 0.9])
    slopes = model.site_slopes()
    whole = slopes[slopes.site == "0"]
    np.testing.assert_allclose(whole.estimate, model.coef_.ravel())
    np.testing.assert_allclose(
        whole.std_error, model.coef_table().query("term != 'Intercept'").std_error
    )
    own = (data.sites == 1) & (data.X[0] > 0.3)
    below = data.y[own, None] < model.predict(data.X[own], site=1)
    np.testing.assert_allclose(below.mean(axis=0), [0.1, 0.5, 0.9], atol=0.04)


def test_differences_that_are_not_identified_are_left_and_named():
    data = uneven(0, 10, 300)
    model, alone = fitted(data, [0.1, 0.5, 0.9]), fitted(data, 0.9)
    assert np.abs(z_scores(alone, model.coef_[2])).max() < 0.5
    assert noted(model, "too much noise for the summaries to identify")
    assert noted(alone, "too much noise for the summaries to identify")


def test_slopes_that_show_no_difference_are_spared_a_costly_restoration():
    data = uneven(0, 1.7, growth=0)
    model = fitted(data, [0.1, 0.5, 0.9])
    assert np.abs(z_scores(fitted(data, 0.9), model.coef_[2])).max() < 0.5
    assert noted(model, "No slope shows any")
    assert np.ptp(model.intercept_) == pytest.approx(2 * ndtri(0.9), rel=0.25)


def test_a_models_file_grows_in_proportion_to_its_quantiles(tmp_path):
    data, sizes = rows(0, lacks=["a"]), []
    for count in (19, 57):
        model = fitted(data, np.arange(1, count + 1) / (count + 1))
        model.save(tmp_path / "model.json")
        sizes.append((tmp_path / "model.json").stat().st_size)
    assert sizes[1] < 3 * sizes[0]
    loaded = fq.load(tmp_path / "model.json")
    pd.testing.assert_frame_equal(loaded.coef_table(), model.coef_table())
    assert len(loaded.wald_test("a")) == 57


@pytest.mark.parametrize("grouped", [False, True])
def test_many_quantiles_have_the_errors_that_the_whole_covariance_gives(grouped, monkeypatch):
    data, quantiles = uneven(0, 1, 200), np.arange(1, 18) / 18
    groups = np.arange(1200) // 2 if grouped else None
    kept = fitted(data, quantiles, groups=groups)
    monkeypatch.setattr("fedquantile.quantile.joint.MOST_LINKED", 17)
    whole = model_state(fitted(data, quantiles, groups=groups)).result.covariance
    np.testing.assert_allclose(kept.coef_table().std_error, np.sqrt(whole.diagonal()))
    among = whole.reshape(17, 5, 17, 5)[::2, :, ::2].reshape(45, 45)
    np.testing.assert_allclose(model_state(kept).result.covariance, among, atol=1e-12)
    monkeypatch.undo()
    assert kept.equal_slopes_test().attrs["quantiles"] == tuple(quantiles[::2])
