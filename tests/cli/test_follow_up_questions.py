"""Questions that are asked of some people only, from the draft to the slopes."""

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq

N = 1500


@pytest.fixture
def table():
    """The slopes are 2 for smoking at all, 0.5 for each cigarette, and 3 for a filter."""
    rng = np.random.default_rng(0)
    smoker = rng.random(N) < 0.4
    cigs = pd.Series(rng.integers(1, 30, N)).where(smoker)
    kind = pd.Series(rng.choice(["bare", "filter"], N)).where(smoker)
    y = 20 + 2 * smoker + 0.5 * cigs.fillna(0) + 3 * (kind == "filter") + rng.normal(size=N)
    return pd.DataFrame(
        {"cigs": cigs, "kind": kind, "smoker": 1 * smoker, "age": rng.uniform(18, 80, N), "y": y}
    )


@pytest.fixture
def drafted(cli):
    def drafted(frame, more=""):
        frame.to_csv("t.csv", index=False)
        cli(f"init t.csv --outcome y --quantile 0.5 {more}")
        return {column.name: column for column in fq.Study.load("study.toml").columns}

    return drafted


@pytest.mark.parametrize("stray", [0, 0.03, 0.2])
@pytest.mark.parametrize("coding", [{0: 0, 1: 1}, {0: "no", 1: "yes"}])
def test_the_draft_gives_the_true_slopes(cli, drafted, table, coding, stray):
    rng = np.random.default_rng(1)
    for name in ("cigs", "kind"):
        table[name] = table[name].mask(rng.random(N) < stray)
    table.loc[table.index[table.smoker == 0][: int(300 * stray)], "cigs"] = 0
    assert list(drafted(table.assign(smoker=table.smoker.map(coding)))) == [*table.columns[:-1]]
    cli("summarize study.toml t.csv --site a --only coefficients -o a.json")
    cli("combine study.toml a.json -o m.json --table c.csv")
    slopes = pd.read_csv("c.csv")[1:]
    assert (abs(slopes.estimate - [0.5, 3, 2, 0]) < 3 * slopes.std_error).all()
    assert slopes.std_error.max() < 0.3


def test_run_tells_a_site_that_lacks_the_question_from_those_not_asked(cli, table):
    table["site"] = np.arange(N) % 3
    table["cigs"] = table.cigs.mask(table.site == 2)
    table.to_csv("t.csv", index=False)
    assert "'cigs' is asked only where" in cli("run t.csv --outcome y --site-column site -o o").out
    slope = pd.read_csv("o/coefficients.csv").query("quantile == 0.5 and term == 'smoker'")
    assert slope.estimate.item() == pytest.approx(2, abs=0.5)


def test_run_leaves_out_a_column_that_one_site_asks_of_some_only(cli, table):
    table = table[["smoker", "age", "y"]].assign(site=np.arange(N) % 2)[:400]
    table["age"] = table.age.mask((table.site == 0) & (table.smoker == 1))
    table.to_csv("t.csv", index=False)
    assert "Left out 'age'" in cli("run t.csv --outcome y --site-column site -o o").out


def test_a_follow_up_question_may_have_its_own(drafted, table):
    rng = np.random.default_rng(2)
    table["rolled"] = pd.Series(rng.choice(["yes", "no"], N)).where(table.kind == "bare")
    rolled = drafted(table)["rolled"]
    assert rolled.only_if == {"smoker": (1, 1), "kind": ("bare",)}
    assert rolled.otherwise == "no"


def test_the_column_that_says_who_was_asked_stays_among_dummies(drafted, table):
    former = (table.smoker == 0) & (np.arange(N) % 2 == 0)
    table.insert(0, "former", 1 * former)
    table.insert(0, "status", np.where(former, 0.5, 0) - table.smoker * 2)
    assert drafted(table)["cigs"].only_if == {"smoker": (1, 1)}


def test_a_column_is_left_out_if_the_slopes_would_hang_on_a_guess(drafted, table):
    rng = np.random.default_rng(3)
    values, insured = pd.Series(rng.normal(50, 5, N)), rng.random(N) < 0.7
    unclear = {
        "pension": values.where(table.age > 45),
        "premium": values.where(insured & (table.smoker == 0)),
        "excess": values.where(table.y > 21),
        "pressure": values.where(np.arange(N) % 2 == 0),
    }
    table["survey_year"] = 2010 + np.arange(N) % 2
    assert not unclear.keys() & drafted(table.assign(insured=insured, **unclear)).keys()
    assert not drafted(table.assign(**unclear), "--include age,pension")["pension"].only_if


def test_cells_that_are_missing_at_random_are_left_to_imputation(drafted, table):
    rng = np.random.default_rng(4)
    chance = {"a": 0.3, "b": 0.1 + 0.6 * table.smoker, "c": 1 / (1 + np.exp((60 - table.age) / 5))}
    more = {n: pd.Series(rng.normal(size=N)).mask(rng.random(N) < p) for n, p in chance.items()}
    columns = drafted(table.assign(**more))
    assert not any(columns[name].only_if for name in more)
