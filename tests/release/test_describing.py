import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.optimize import linprog

import fedquantile as fq
from fedquantile.disclosure.describing import description_of
from fedquantile.disclosure.message import InvalidMessage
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


def test_a_small_cell_takes_the_next_smallest_level_with_it():
    ward = ["p"] * 20 + ["q"] * 9 + ["r"] + ["p"] * 20 + ["q"] * 6 + ["r"] * 4
    whole, a, b = described(trial(ward=ward), "arm").groups
    assert whole.columns["ward"].counts == {"p": 40, "q": 15, "r": 5}
    assert a.columns["ward"].counts == b.columns["ward"].counts == {"p": 20}


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from([3, 5]))
def test_no_small_cell_is_given_or_follows_from_the_totals(seed, cell):
    rng = np.random.default_rng(seed)
    frame = trial(90, seed, ward=rng.choice([*"pqrs"], 90, p=[0.5, 0.3, 0.1, 0.1]))
    frame["arm"] = rng.choice([*"abc"], 90, p=[0.5, 0.3, 0.2])
    cells = pd.crosstab(frame.arm, frame.ward)
    if cells.sum().min() < cell or cells.shape != (3, 4):
        return
    description = described(frame, "arm", policy=fq.Policy(min_cell=cell))
    assert min(description.counts()) >= cell
    shown = [[g.columns["ward"].counts.get(w) for w in cells] for g in description.groups[1:]]
    truth = cells.to_numpy().ravel()
    bounds = [(0, None) if n is None else (n, n) for line in shown for n in line]
    margins = np.vstack([np.kron(np.eye(3), np.ones(4)), np.kron(np.ones(3), np.eye(4))])
    assert all(high in (None, n) for (_, high), n in zip(bounds, truth, strict=True))
    for unit in np.eye(12)[(truth > 0) & (truth < cell)]:
        low, high = (
            sign * linprog(sign * unit, A_eq=margins, b_eq=margins @ truth, bounds=bounds).fun
            for sign in (1, -1)
        )
        assert high - low >= cell - 1e-6


def test_counts_are_of_people():
    ward = (["p"] * 24 + ["q"] * 6) * 2
    patient = [*range(24), *[24] * 6, *range(30, 60)]
    _, a, _ = described(trial(ward=ward, patient=patient), "arm", id="patient").groups
    assert (a.rows, a.people, a.columns["ward"].counts) == (30, 25, {})


@pytest.mark.parametrize("odd", [[1.0, 2.0], [1.0] * 2, [0.1, -0.1, 0.2, 4.0]])
def test_a_mean_that_shows_a_few_people_in_one_arm_is_held_back_in_both(odd):
    dose = np.r_[odd, np.zeros(30 - len(odd)), np.arange(30) % 5]
    whole, a, b = (g.columns["dose"] for g in described(trial(dose=dose), "arm").groups)
    assert whole.mean == pytest.approx(dose.mean())
    assert a.mean is b.mean is None


@pytest.mark.parametrize(("in_a", "in_b", "shown"), [(1, 0, 0), (2, 2, 0), (1, 4, 4), (3, 3, 6)])
def test_no_few_empty_cells_are_counted(in_a, in_b, shown):
    frame = trial()
    frame.loc[[*range(in_a), *range(30, 30 + in_b)], "x"] = np.nan
    whole, a, b = (group.columns["x"] for group in described(frame, "arm").groups)
    assert whole.empty == a.empty + b.empty == shown
    sums = (30 - a.empty) * a.mean + (30 - b.empty) * b.mean
    assert (60 - shown) * whole.mean == pytest.approx(sums)


def test_an_exposure_that_differs_from_another_in_two_people_gets_no_groups():
    frame = trial(treated=["no"] * 32 + ["yes"] * 28, sex=["f", "m"] * 30)
    groups = described(frame, "arm", "treated", "sex").groups
    assert {group.exposure for group in groups} == {"", "arm", "sex"}


@pytest.mark.parametrize("n", [20, 42, 400, 3000])
def test_a_centile_is_near_the_true_one_and_no_rows_value(n):
    frame = trial(n, n)
    for group in described(frame, "arm").groups:
        values = (frame[frame.arm == group.level] if group.level else frame).x.to_numpy()
        centiles = np.array(group.columns["x"].centiles)
        assert np.abs(centiles[:, None] - values).min() > 1e-7
        shares = (values < centiles[:, None]).mean(axis=1)
        wanted = np.arange(1, len(centiles) + 1) / (len(centiles) + 1)
        assert shares == pytest.approx(wanted, abs=0.01 + 2 / len(values))


def test_no_centile_moves_with_the_greatest_value():
    frame = trial(20)
    far = frame.assign(y=frame.y.where(frame.y < frame.y.max(), 1e6))
    before, after = (described(one, "arm").groups for one in (frame, far))
    assert [g.outcome.centiles for g in before] == [g.outcome.centiles for g in after]
    assert after[0].outcome.mean is None


def test_the_outcomes_mean_cannot_be_subtracted_from_the_one_without_extremes():
    # With ties at the top, the two differ in one row alone.
    frame = trial(200, y=np.r_[np.arange(199) % 10, 16.0])
    nudged = frame.assign(y=frame.y + 0.01 * (frame.y == 16))
    found = described(frame).groups[0].outcome
    assert found == described(nudged).groups[0].outcome
    assert found.mean == pytest.approx(frame.y.mean(), abs=frame.y.sem() / 10)


def test_a_description_that_does_not_add_up_is_refused():
    description = described(trial(sex=["f", "m"] * 30), "arm")
    whole, a, _ = description.groups
    with pytest.raises(InvalidMessage, match="add up"):
        replace(description, groups=(whole, a))
    with pytest.raises(InvalidMessage, match="more counts than rows"):
        replace(a, columns=whole.columns)
