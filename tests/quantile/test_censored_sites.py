"""Censored times across sites, in one round."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.quantile.combined import model_state
from tests.quantile.federations import censored_rows, noted, z_scores

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")
EXACT = fq.Policy(allow_order_statistics=True)


def fit(rows, quantile=0.5, roles=(), **settings):
    model = fq.FederatedQuantileRegressor(quantile, **settings)
    return model.fit(rows.X, rows.y, rows.sites, event=rows.event, **dict(roles))


def summary(rows, quantile=0.5, **settings):
    model = fq.FederatedQuantileRegressor(quantile, **settings)
    return model.summarize(rows.X, rows.y, event=rows.event, site="s")


def only(rows, kept):
    return type(rows)(*(field[kept] for field in rows))


def test_intervals_cover_with_a_column_that_one_site_lacks():
    """Of 240 intervals at 90%."""
    scores = []
    for seed in range(40):
        rows = censored_rows(seed)
        rows.X.loc[rows.sites == "s0", "dose"] = np.nan
        scores.append(z_scores(fit(rows, [0.25, 0.5]), rows.slopes))
    assert 0.84 < np.mean(np.abs(scores) < 1.645) < 0.96


def test_one_round_is_near_the_pooled_fit_and_as_precise():
    rows = censored_rows(0, [1000] * 3)
    pooled = fq.QuantileRegressor().fit(rows.X, rows.y, event=rows.event)
    model = fit(rows)
    assert np.abs(z_scores(model, pooled.coef_)).max() < 1
    np.testing.assert_allclose(
        model.coef_table().std_error, pooled.coef_table().std_error, rtol=0.2
    )
    assert noted(model, "times are censored")


def test_without_censoring_the_fit_is_the_ordinary_one():
    rows = censored_rows(0, follow_up=[99] * 3)
    plain = fq.FederatedQuantileRegressor(0.5).fit(*rows[:3])
    pd.testing.assert_frame_equal(fit(rows).coef_table(), plain.coef_table())


@pytest.mark.parametrize("quantiles", [[0.7, 0.15, 0.4], np.linspace(0.15, 0.7, 12)])
def test_each_quantile_is_from_the_sites_that_reach_it(tmp_path, quantiles):
    rows = censored_rows(0, [600] * 5, follow_up=[-1.6, -0.3, 0.5, 99])
    fit(rows, quantiles).save(tmp_path / "model.json")
    model, top = fq.load(tmp_path / "model.json"), np.argmax(quantiles)
    assert "does not reach quantile 0.15" in model.sites_left_out_["s0"]
    assert noted(model, "At quantile 0.7, site 's1', 's2' is left out")
    last = fit(only(rows, rows.sites > "s2"), [0.7])
    np.testing.assert_allclose(model.coef_[top], last.coef_[0], atol=1e-3)
    np.testing.assert_allclose(model.coef_covariance_[top], last.coef_covariance_[0], atol=1e-5)
    assert model.lack_of_fit().df[top] == last.lack_of_fit().df[0] == 3
    assert np.linalg.eigvalsh(model_state(model).result.covariance)[0] > -1e-12
    assert model.equal_slopes_test().p_value[0] > 0.01
    assert np.isnan(model.predict(rows.X[:1], site="s1")[0, top])
    assert np.isnan(model.site_intercepts_["s1"][top])
    own = model.site_slopes().set_index(["site", "quantile"]).own_estimate
    assert own["s1", 0.7].isna().all() and own["s1", 0.15].notna().all()


def test_fits_on_more_and_fewer_sites_covary_through_those_in_common():
    """Half of the lower fit comes from the higher fit's one site."""
    model = fit(censored_rows(0, [4000] * 2, follow_up=[0.3, 99]), [0.1, 0.6])
    covariance = model_state(model).result.covariance
    linked = covariance[1, 5] / np.sqrt(covariance[1, 1] * covariance[5, 5])
    assert linked == pytest.approx(0.04 / np.sqrt(0.09 * 0.24 * 2), abs=0.04)


def test_a_quantile_that_no_site_reaches_is_refused_with_the_highest_that_can_be_had():
    rows = censored_rows(0, [600] * 2, follow_up=[-1, -0.5])
    reach = summary(only(rows, rows.sites == "s1")).models["main"].quantile.reach
    assert 0.15 < reach < rows.event[600:].mean()
    with pytest.raises(fq.NotIdentifiedError, match=f"reaches quantile 0.5. .* had is {reach}"):
        fit(rows)
    with pytest.raises(fq.NotIdentifiedError, match=r"serve for 0.1 \(quantile="):
        fit(rows, [0.1, 0.5])
    assert fit(rows, reach).sites_ == ("s1",)


def test_no_plane_passes_through_an_event_unless_the_site_allows_that():
    rows = censored_rows(0, [200])
    for policy, through in ((EXACT, 4), ("default", 0)):
        part = summary(rows, policy=policy).models["main"].quantile
        fitted = part.at_mean + (rows.X - rows.X.mean()).to_numpy() @ part.slopes[0]
        assert np.sum(np.abs(fitted - rows.y) < 1e-6) == through
    assert summary(rows).models["main"].quantile == summary(rows).models["main"].quantile


def test_the_policy_counts_events():
    rows = censored_rows(0, [300])
    assert summary(rows).rows.events == rows.event.sum()
    assert summary(rows._replace(event=np.arange(300) > 1)).rows.events == 300
    with pytest.raises(fq.PolicyError, match="2 rows with the event"):
        summary(rows._replace(event=np.arange(300) < 2))
    with pytest.raises(fq.PolicyError, match="9 rows with the event for 4 coefficients"):
        summary(rows._replace(event=np.arange(300) < 9))


def test_a_level_with_two_events_tells_nothing_of_their_times_and_has_no_weight():
    rows = censored_rows(0, [400] * 2)
    rare = np.arange(800) % 20 == 0
    rows.X["rare"] = rare * 1.0
    rows.event[:400][rare[:400]] = np.arange(20) < 2
    first, later = only(rows, rows.sites == "s0"), only(rows, rows.sites == "s0")
    later.y[0] += 0.3
    slopes = [summary(one, policy=EXACT).models["main"].quantile.slopes for one in (first, later)]
    np.testing.assert_allclose(*slopes, atol=1e-6)
    both, other = fit(rows), fit(only(rows, rows.sites == "s1"))
    assert both.coef_covariance_[3, 3] == pytest.approx(other.coef_covariance_[3, 3], rel=0.3)
    assert both.coef_covariance_[0, 0] < 0.7 * other.coef_covariance_[0, 0]


def test_empty_cells_are_imputed_with_regard_to_the_event():
    rows = censored_rows(0, [1500] * 2)
    whole = fit(rows)
    rows.X.loc[np.arange(3000) % 4 == 0, "arm"] = np.nan
    model = fit(rows)
    assert noted(model, "were imputed") and np.abs(z_scores(model, whole.coef_)).max() < 1.5
    assert model.coef_covariance_[0, 0] > whole.coef_covariance_[0, 0]


def test_repeated_rows_of_one_person_add_no_precision():
    rows, copies = censored_rows(0), np.arange(900).repeat(3)
    repeated = type(rows)(rows.X.iloc[copies], *(field[copies] for field in rows[1:]))
    errors = fit(repeated, roles={"groups": copies}).coef_table().std_error
    np.testing.assert_allclose(errors, fit(rows).coef_table().std_error, rtol=0.25)


def test_every_model_of_a_plan_is_censored():
    rows = censored_rows(0, [500] * 2)
    study = fq.Study(
        outcome="time",
        event="died",
        columns=[fq.Column(name) for name in rows.X],
        quantiles=[0.5],
        models={
            "all": {"formula": "log(time) ~ arm + age + dose"},
            "treated": {"formula": "log(time) ~ age + dose", "where": {"arm": 1}},
        },
    )
    model = fq.FederatedQuantileRegressor(study=study)
    model.fit(rows.X.assign(died=rows.event), np.exp(rows.y), rows.sites)
    assert np.abs(z_scores(model["all"], fit(rows).coef_)).max() < 1
    assert np.abs(z_scores(model["treated"], rows.slopes[1:])).max() < 3
    assert noted(model["treated"], "times are censored")


def test_what_would_ignore_the_censoring_is_refused():
    rows, model = censored_rows(0, [300]), fq.FederatedQuantileRegressor(0.5)
    with pytest.raises(fq.InputError, match="one round only"):
        fit(rows, method="iterative")
    plain = model.summarize(rows.X[1:], rows.y[1:], site="t")
    with pytest.raises(fq.SummaryError, match="only one was written with an event"):
        model.combine([summary(rows), plain])
    with pytest.raises(fq.SummaryError, match="not those that are reached"):
        replace(summary(rows).models["main"].quantile, quantiles=np.array([0.4]))


def test_times_on_a_grid_of_visits_are_spread_over_it():
    rows = censored_rows(0, [1000] * 2, follow_up=[1.5, 1.5])
    X, visits = rows.X[["arm"]], np.ceil(rows.y / 0.75) * 0.75
    model, smooth = fit(rows._replace(X=X, y=visits)), fit(rows._replace(X=X))
    assert abs(z_scores(model, smooth.coef_)[0]) < 1.5
    np.testing.assert_allclose(model.coef_covariance_, smooth.coef_covariance_, rtol=0.6)
    alone = fq.QuantileRegressor().fit(X, visits, event=rows.event)
    assert abs(alone.coef_[0] - smooth.coef_[0]) < 2 * alone.coef_table().std_error[1]


def test_a_site_of_early_events_does_not_set_the_result():
    rows = censored_rows(0, [600] * 3)
    rows.y[:600] /= 10
    # By inverse variances the slopes would be those of that site, a tenth of the others'.
    np.testing.assert_allclose(fit(rows).coef_ / rows.slopes, 0.55, atol=0.2)
