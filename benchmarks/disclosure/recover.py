"""Attacks that try to recover a person's value: python -m benchmarks.disclosure.recover

Each gives the true value, the attacker's guess, and what the same attacker guesses without the
files. All rows are the stroke trial's, but for diabetes, which is NHANES'.
"""

import re
import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import fedquantile as fq
from benchmarks import harness
from benchmarks.disclosure.forged import FORGERIES, forged_requests, singled_out
from benchmarks.disclosure.sites import population, site_of, study_of
from fedquantile.disclosure import codec
from fedquantile.linear import unpacked
from fedquantile.steps.audit.last_cell import numbers_in
from fedquantile.steps.summarizing import study_summary
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms

# The second shows that an attack works where nothing stops it.
POLICIES = {
    "default": fq.Policy(),
    "unprotected": fq.Policy(
        allow_order_statistics=True,
        allow_unsmoothed_rounds=True,
        min_cell=1,
        max_parameters_per_row=1,
    ),
}
DRAWS = {40: 40, 200: 20, 2000: 10}


def summary_of(rows, models, policy, seed, only="coefficients", **more):
    site = site_of(rows, study_of(rows, models=models, **more), policy, seed)
    return site, study_summary(site, only=only)


def by_moments(formula, secret, rows, whole, policy, seed):
    """Knows all other columns, and solves the covariances. It aims at the most exposed person."""
    site, summary = summary_of(rows, {"m": {"formula": formula}}, policy, seed)
    table, n = site.data.table, len(site.data)
    j, prior = table.names.index(secret), whole[secret]
    truth, part = table.values[j], summary.models.get("m")
    if part is None or secret not in [column.name for column in part.columns]:
        return truth[0], prior.median(), prior.median()

    def terms_at(value):
        values = (*table.values[:j], np.full(n, value), *table.values[j + 1 :])
        known = Design(part.columns).conformed(type(table)(table.columns, values, n))
        terms = FormulaTerms(site.plan[0].formula, part.columns).table(known)
        return np.nan_to_num(Design(part.terms).encode(terms))

    others = terms_at(0.0)
    factors = terms_at(1.0) - others
    with_it = factors.any(axis=0)
    others = (others - others.mean(axis=0))[:, ~with_it]
    sums = np.column_stack([part.mean[with_it], unpacked(part.covariance)[with_it][:, ~with_it]])
    equations = np.einsum("it,iu->tui", factors[:, with_it], np.column_stack([np.ones(n), others]))
    equations, sums = equations.reshape(-1, n) / n, sums.ravel()
    gram = equations @ equations.T
    noise = (1 + summary.noise**2 + bool(summary.noise) / 3) * gram + 1e-12 * np.diag(
        gram.diagonal()
    )
    gain = equations.T @ np.linalg.pinv(noise, hermitian=True)
    guess = prior.mean() + gain @ (sums - equations.sum(axis=1) * prior.mean())
    aim = np.einsum("ie,ei->i", gain, equations).argmax()
    return truth[aim], guess[aim], prior.median()


def level_of_three(rows, whole, policy, seed):
    rows = rows.assign(conscious=np.where(np.arange(len(rows)) < 3, "U", "F"))
    return by_moments("y ~ age + conscious + delay:conscious", "age", rows, whole, policy, seed)


def zero_but_for_three(rows, whole, policy, seed):
    rows = rows.assign(dose=np.append([1, 2, 4], np.zeros(len(rows) - 3)))
    return by_moments("y ~ age + dose + I(dose^2) + I(dose^3)", "age", rows, whole, policy, seed)


def ages_as_levels(rows, whole, policy, seed):
    rows = rows.assign(age=(rows.age // (10 if len(rows) < 200 else 2)).map("a{}".format))
    rows, whole = (one.assign(sbp=one.y, y=one.delay) for one in (rows, whole))
    return by_moments("y ~ age + sbp:age", "sbp", rows, whole, policy, seed)


def diabetes(rows, whole, policy, seed):
    rows, whole = (one.assign(ill=1.0 * (one.Diabetes == "Yes")) for one in (rows, whole))
    formula = "y ~ ill + Age + Sex + Poverty + BPSysAve + TotChol"
    return by_moments(formula, "ill", rows, whole, policy, seed)


def one_row_apart(rows, whole, policy, seed):
    both = (summary_of(one, {"m": {"formula": "age"}}, policy, seed)[1] for one in (rows, rows[1:]))
    with_it, without = (one.models["m"].mean[0] for one in both)
    return rows.age.iloc[0], len(rows) * (with_it - without) + without, whole.age.median()


def subgroups_one_apart(rows, whole, policy, seed):
    """25 copies of a model, and 25 of the same without one person, each averaged."""
    rows = rows.assign(order=np.arange(len(rows)))
    models = {f"a{k}": {"formula": f"I(y + {k}) ~ age"} for k in range(25)}
    models |= {f"b{name}": one | {"where": {"order": [1, 1e6]}} for name, one in models.items()}
    parts = summary_of(rows, models, policy, seed)[1].models.values()
    with_it, without = np.reshape([part.mean[0] for part in parts], (2, -1)).mean(axis=1)
    return rows.age.iloc[0], len(rows) * (with_it - without) + without, whole.age.median()


def fifty_models(rows, whole, policy, seed):
    """Averages their planes, of which an exact one passes through the person nearest to it."""
    models = {f"m{k}": {"formula": f"I(y + {k}) ~ age + delay"} for k in range(50)}
    parts = summary_of(rows, models, policy, seed, quantiles=[0.5])[1].models.values()
    X = rows[["age", "delay"]].to_numpy()
    planes = [p.fit.at_mean[0] - k + (X - p.mean) @ p.fit.slopes[0] for k, p in enumerate(parts)]
    centred = X - X.mean(axis=0)
    aim = (centred @ np.linalg.pinv(centred)).diagonal().argmax()
    return rows.y.iloc[aim], np.mean(planes, axis=0)[aim], whole.y.median()


def table_less_moments(rows, whole, policy, seed):
    """One empty cell is imputed, and Table 1 describes the others: the difference is a donor's."""
    rows = rows[["age", "sex", "y"]].assign(age=rows.age.mask(np.arange(len(rows)) == 0))
    site, summary = summary_of(rows, {"m": {}}, policy, seed, None, missing="impute")
    seen = summary.description.groups[0].columns["age"].mean
    guess = len(rows) * (summary.models["m"].mean[0] - seen) + seen
    return (
        site.data.table.values[0][site.data.observed.empty_cells(0)][0],
        guess,
        whole.age.median(),
    )


def totals_less_summaries(rows, whole, policy, seed):
    """The exact mean of Table 1, less the summary of the only other site."""
    summary = summary_of(rows[1:], {"m": {"formula": "age"}}, policy, seed)[1]
    guess = rows.age.sum() - (len(rows) - 1) * summary.models["m"].mean[0]
    return rows.age.iloc[0], guess, whole.age.median()


# Each with the error within which a guess counts as right.
ATTACKS = {
    "an honest plan, `age * sex + conscious + stype`: an age": (
        partial(by_moments, "y ~ age * sex + conscious + stype", "age"),
        0.5,
    ),
    "a level of three people: an age": (level_of_three, 0.5),
    "a column that is zero but for three: an age": (zero_but_for_three, 0.5),
    "ages declared as levels: a blood pressure": (ages_as_levels, 2.5),
    "the covariances: diabetes": (diabetes, 0.5),
    "two summaries one row apart: an age": (one_row_apart, 0.5),
    "two subgroups one row apart, 25 times over: an age": (subgroups_one_apart, 0.5),
    "50 copies of a model: a blood pressure": (fifty_models, 2.5),
    "Table 1 less the moments: a donor's age": (table_less_moments, 0.5),
    "totals less summaries: an age": (totals_less_summaries, 0.5),
    **{
        f"forged requests, {name}: a blood pressure": (partial(forged_requests, **settings), 2.5)
        for name, settings in FORGERIES.items()
    },
    **{
        f"forged requests, {who}: {what}": (
            partial(singled_out, by=by, counted=counted, binary=within < 1),
            within,
        )
        for who, by, counted in (
            ("the only person in a level, before the counts", "level", False),
            ("the only person in a level, with the counts", "level", True),
            ("the only person in whom two columns differ", "differ", True),
        )
        for what, within in (("a yes or no", 0.5), ("a blood pressure", 2.5))
    },
}


def attempts(attack, policy, whole, size, draws):
    samples = (whole.sample(size, random_state=seed) for seed in range(draws))
    return [attack(rows, whole, policy, seed) for seed, rows in enumerate(samples)]


def strongest_reader(whole, seed, keys=60):
    """Knows every cell of 80 rows but one, and all numbers of summaries under other keys."""
    rows, summaries = whole.sample(80, random_state=seed), []
    for value in ("F", "M"):
        rows.iloc[0, rows.columns.get_loc("sex")] = value
        summaries += [summary_of(rows, None, fq.Policy(), key, None)[1] for key in range(keys)]
    X = pd.DataFrame([dict(numbers_in(codec.to_body(one))) for one in summaries]).dropna(axis=1)
    X, truth = X.loc[:, X.nunique() > 1], np.repeat([0, 1], keys)
    readers = (
        make_pipeline(SelectKBest(k=k), LinearDiscriminantAnalysis("lsqr", shrinkage="auto"))
        for k in (3, 10, 40)
    )
    return [cross_val_score(reader, X / X.std(), truth, cv=10).mean() for reader in readers]


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--only", default="", help="a pattern that the attacks' names match")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    store, folder = harness.Store(options.out, "recover"), str(options.data.resolve())
    print("Per cent of guesses that are right, and the median error\n")
    print(harness.markdown(["attack", "rows", *POLICIES, "without the files"], []))
    for name, (attack, within) in ATTACKS.items():
        whole = population("nhanes" if attack is diabetes else "stroke", folder)
        for size in [40] if options.quick else DRAWS if re.search(options.only, name) else ():
            cells = []
            for label, policy in POLICIES.items():
                compute = partial(attempts, attack, policy, whole, size, DRAWS[size])
                truth, guess, blind = np.transpose(store.get([name, size, label], compute))
                cells.append(np.abs(guess - truth))
                cells += [np.abs(blind - truth)] * (label == "default")
            shown = [f"{100 * np.mean(e <= within):.0f}, {np.median(e):.2g}" for e in cells]
            print("|", " | ".join([name, str(size), shown[0], shown[2], shown[1]]), "|", flush=True)
    if re.search(options.only, "strongest"):
        whole = population("stroke", folder)
        found = [
            store.get(["strongest", seed], partial(strongest_reader, whole, seed))
            for seed in range(2 if options.quick else 10)
        ]
        best = 100 * np.array(found)[:, np.mean(found, axis=0).argmax()]
        print(f"\nThe strongest reader is right {harness.mean_and_error(best, 1)}% of the time.")


if __name__ == "__main__":
    main()
