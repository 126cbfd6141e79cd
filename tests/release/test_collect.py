import numpy as np
import pandas as pd
import pytest
from scipy.stats import zscore

import fedquantile as fq
from fedquantile.disclosure.collect import MAX_SITES, collect
from fedquantile.disclosure.site import Site
from fedquantile.tables.rows import make_rows

STUDY = fq.Study(outcome="y", columns=[fq.Column("height"), fq.Column("flag")])


def summary(site, seed, study=None, height=lambda h: h, outcome=1.0, share=0.5, **more):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"height": height(rng.normal(170, 9, 300)), "flag": rng.random(300) < share, **more}
    )
    y = outcome * rng.normal(10, 2, 300)
    return Site(make_rows(X, y, study=study), site=site, policy="default").summarize()


def test_the_same_summary_twice_is_refused_under_any_name(tmp_path):
    for name in ("a.json", "b.json"):
        summary("north", 0).save(tmp_path / name)
    with pytest.raises(fq.SummaryError, match=r"b\.json and .*a\.json are both from site 'north'"):
        collect([tmp_path / "a.json", tmp_path / "b.json"])
    with pytest.raises(fq.SummaryError, match="same rows twice"):
        collect([summary("north", 0), summary("south", 0)])


@pytest.mark.filterwarnings("ignore:.*has no fit")
@pytest.mark.parametrize("cls", [fq.FederatedQuantileRegressor, fq.PersonalizedConformalRegressor])
def test_many_small_sites_are_not_taken_for_copies_of_each_other(cls):
    rng, arm = np.random.default_rng(0), 1.0 * (np.arange(20)[:, None] < 2)
    outcomes = zscore(rng.normal(size=(60, 20)), axis=1)
    summaries = [cls().summarize(arm, y, site=f"s{k}") for k, y in enumerate(outcomes)]
    moments = {(one.moments.outcome_mean, one.moments.outcome_spread) for one in summaries}
    assert len(moments) < len(collect(summaries)) == 60


@pytest.mark.filterwarnings("ignore:.*has no fit")
def test_a_copy_of_a_site_without_a_fit_is_refused():
    rng, model = np.random.default_rng(0), fq.FederatedQuantileRegressor()
    X, days = rng.normal(size=(300, 2)), rng.exponential(100, 300)
    twice = [model.summarize(X, days.clip(0, 40), event=days < 40, site=name) for name in "ab"]
    with pytest.raises(fq.SummaryError, match="same rows twice"):
        collect(twice)


def test_another_study_and_a_missing_part_are_refused():
    other = fq.Study(outcome="y", columns=STUDY.columns, quantiles=(0.5,))
    mixed = [summary("north", 0, STUDY), summary("south", 1, other)]
    with pytest.raises(fq.SummaryError, match=r"'south'.*another study"):
        collect(mixed, study=STUDY)
    with pytest.raises(fq.SummaryError, match="different studies"):
        collect(mixed)
    with pytest.raises(fq.SummaryError, match="no quantile part"):
        collect(mixed[:1], part="models")


def test_too_many_sites_are_refused_before_any_is_read():
    with pytest.raises(fq.SummaryError, match="limit"):
        collect(["absent.json"] * (MAX_SITES + 1))


@pytest.mark.parametrize(
    "convert",
    [lambda h: h / 100, lambda h: h / 2.54, lambda h: h * 10],
    ids=["metres", "inches", "millimetres"],
)
def test_other_units_are_named_by_site_and_column(convert):
    with pytest.raises(fq.InputError, match="site 'east', 'height' seems to be in other units"):
        collect([summary("north", 0), summary("south", 1), summary("east", 2, height=convert)])


def test_an_outcome_in_other_units_is_named_even_between_two_sites():
    with pytest.raises(fq.InputError, match=r"'south', 'the outcome' seems.*'north'"):
        collect([summary("north", 0), summary("south", 1, outcome=1000)])


def test_populations_that_merely_differ_raise_no_warning():
    shorter = summary("east", 2, height=lambda h: 1.4 * h - 85, share=0.02)
    assert len(collect([summary("north", 0), summary("south", 1), shorter])) == 3


def test_levels_spelt_two_ways_are_refused():
    with pytest.raises(fq.InputError, match="'icu' at 'north'; 'ICU' at 'south'"):
        collect([summary("north", 0, ward="icu"), summary("south", 1, ward="ICU")])


def test_a_level_added_to_the_study_leaves_other_sites_files_valid():
    before, after = (
        fq.Study(outcome="y", columns=[fq.Column("ward", "categorical", levels)])
        for levels in (("a", "b"), ("a", "b", "c"))
    )
    north = summary("north", 0, before, ward=["a", "b"] * 150)
    south = summary("south", 1, after, ward=["a", "b", "c"] * 100)
    assert len(collect([north, south], study=after)) == len(collect([north, south])) == 2
    with pytest.raises(fq.SummaryError, match="'ward' is not as the study has it"):
        collect([north, south], study=before)
