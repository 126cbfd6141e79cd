import warnings
from itertools import product

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.disclosure.describing import description_of
from fedquantile.disclosure.site import Site
from fedquantile.tables.rows import table_rows


def described(frame, *exposures, policy="default", **roles):
    columns = [
        fq.Column(name, "categorical", sorted(frame[name].dropna().unique()))
        if frame[name].dtype.kind not in "if"
        else fq.Column(name)
        for name in frame.columns.drop(["y", *roles.values()])
    ]
    models = {name: {"exposure": name} for name in exposures}
    study = fq.Study(outcome="y", columns=columns, models=models, missing="impute", **roles)
    with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
        return description_of(Site(table_rows(frame, study), site="a", policy=policy).data)


def trial(n=60, seed=0, **columns):
    rng = np.random.default_rng(seed)
    arm = np.repeat(["a", "b"], n // 2)
    return pd.DataFrame({"arm": arm, "x": rng.normal(size=n), "y": rng.normal(size=n), **columns})


def test_a_small_cell_is_held_back_and_the_others_are_rounded():
    ward = (["p"] * 41 + ["q"] * 9) + (["p"] * 22 + ["q"] * 28)
    whole, a, b = (
        group.columns["ward"].counts for group in described(trial(100, ward=ward), "arm").groups
    )
    assert (list(a), list(b)) == (["p"], ["p", "q"])
    assert (whole["p"], whole["q"], a["p"]) in product([60, 65], [35, 40], [40, 45])


def test_counts_are_of_people():
    ward = (["p"] * 30 + ["q"] * 20) * 2
    patient = [*range(30), *[30, 31] * 10, *range(50, 100)]
    _, a, b = described(trial(100, ward=ward, patient=patient), "arm", id="patient").groups
    assert (a.columns["ward"].counts, b.columns["ward"].counts) == ({"p": 30}, {"p": 30, "q": 20})


def test_a_mean_does_not_show_the_few_people_who_differ():
    dose = np.r_[1.0, 2.0, np.zeros(28), np.arange(30) % 5]
    _, a, _ = (group.columns["dose"] for group in described(trial(dose=dose), "arm").groups)
    assert (a.mean, a.spread) == (0, 0)


@pytest.mark.parametrize("n", [42, 400, 3000])
def test_figures_lie_within_their_sampling_error_of_the_true_ones(n):
    frame = trial(n, n)
    found = described(frame).groups[0].columns["x"]
    assert [found.mean, found.spread] == pytest.approx(
        [frame.x.mean(), frame.x.std()], abs=1.2 / n**0.5
    )
    shares = (frame.x.to_numpy() < np.array(found.centiles)[:, None]).mean(axis=1)
    assert shares == pytest.approx([0.25, 0.5, 0.75], abs=0.7 / n**0.5)
