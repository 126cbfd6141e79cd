"""Censored times across sites."""

import re

import numpy as np
import pytest

import fedquantile as fq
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
    assert np.abs(z_scores(fit(rows), plain.coef_)).max() < 1
    np.testing.assert_allclose(
        fit(rows).coef_table().std_error, plain.coef_table().std_error, rtol=0.25
    )


def test_sites_whose_follow_up_ends_early_still_count(tmp_path):
    rows = censored_rows(0, [600] * 5, follow_up=[-1.6, -0.3, 0.5, 99])
    fit(rows, [0.7, 0.15, 0.4]).save(tmp_path / "model.json")
    model = fq.load(tmp_path / "model.json")
    pooled = fq.QuantileRegressor([0.7, 0.15, 0.4]).fit(rows.X, rows.y, event=rows.event)
    assert (len(model.sites_), model.n_rows_) == (5, 3000)
    assert np.abs(z_scores(model, pooled.coef_)).max() < 1.5
    with pytest.raises(fq.NotIdentifiedError, match="'s0', 's1', 's2' does not reach"):
        fit(rows, 0.7, method="one-shot")


def test_many_like_sites_do_not_give_the_times_of_those_whose_people_died_early():
    rng, sites = np.random.default_rng(0), np.arange(4000) % 40
    arm = rng.integers(2, size=4000) * 1.0
    times = np.log(rng.exponential(340, 4000)) + 0.7 * arm
    model = fq.FederatedQuantileRegressor(0.2)
    model.fit(arm[:, None], np.minimum(times, np.log(180)), sites, event=times < np.log(180))
    assert len(model.sites_) == 40 and abs(z_scores(model, 0.7)[0]) < 3
    assert model.coef_table().std_error[1] < 0.1


def test_a_quantile_beyond_the_follow_up_is_refused_with_one_that_can_be_had():
    rows = censored_rows(0, [600] * 2, follow_up=[-1, -0.5])
    with pytest.raises(fq.NotIdentifiedError, match=r"does not reach quantile 0.9") as caught:
        fit(rows, 0.9)
    advised = float(re.search(r"about ([\d.]+) at most", str(caught.value))[1])
    assert np.abs(z_scores(fit(rows, advised), rows.slopes)).max() < 3


def test_no_plane_passes_through_an_event():
    rows = censored_rows(0, [200])
    for policy in (EXACT, "default"):
        part = summary(rows, policy=policy).models["main"]
        fitted = part.fit.at_mean + (rows.X.to_numpy() - part.mean) @ part.fit.slopes[0]
        assert np.abs(fitted - rows.y).min() > 1e-6
    assert summary(rows) == summary(rows)


def test_the_policy_counts_events():
    rows = censored_rows(0, [300])
    assert summary(rows).rows.events == pytest.approx(rows.event.sum(), abs=4)
    for events, rule in ((2, "min_cell"), (12, "max_parameters_per_row")):
        few = summary(rows._replace(event=np.arange(300) < events))
        assert not few.models and rule in few.models_left_out["main"]
    assert summary(rows._replace(event=np.arange(300) < 10)).rows.events == 0


def test_a_level_with_two_events_tells_nothing_of_their_times_and_has_no_weight():
    rows = censored_rows(0, [400] * 2)
    rare = np.arange(800) % 20 == 0
    rows.X["rare"] = rare * 1.0
    rows.event[:400][rare[:400]] = np.arange(20) < 2
    first, later = only(rows, rows.sites == "s0"), only(rows, rows.sites == "s0")
    later.y[0] += 0.3
    slopes = [summary(one, policy=EXACT).models["main"].fit.slopes for one in (first, later)]
    np.testing.assert_allclose(*slopes, atol=1e-6)
    both, other = (fit(one, method="one-shot") for one in (rows, only(rows, rows.sites == "s1")))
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
    assert np.abs(z_scores(model["all"], fit(rows).coef_)).max() < 2
    assert np.abs(z_scores(model["treated"], rows.slopes[1:])).max() < 3
    assert noted(model["treated"], "times are censored")


def test_what_would_ignore_the_censoring_is_refused():
    rows, model = censored_rows(0, [300]), fq.FederatedQuantileRegressor(0.5)
    plain = model.summarize(rows.X[1:], rows.y[1:], site="t")
    with pytest.raises(fq.SummaryError, match="only one was written with an event"):
        model.combine([summary(rows), plain])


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
