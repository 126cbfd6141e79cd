"""A predictor in service: through time, along its columns, with no rows, and around a model."""

import time
import warnings
from argparse import Namespace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedquantile as fq
from benchmarks import harness
from benchmarks.harness import markdown, paired_ratio
from benchmarks.protocols.tables import read
from benchmarks.real_tables import FILES, REGRESSIONS
from benchmarks.small_targets import draws
from fedquantile import metrics

Regressor, Classifier = fq.PersonalizedConformalRegressor, fq.PersonalizedConformalClassifier
WEEK = 168


def through_time(arguments: Namespace) -> str:
    """Fitted on the first eight weeks of hourly bicycle hires, then updated every week."""
    frame = read(arguments.data, FILES["bike"][0])[: 5000 if arguments.quick else None]
    X, y, first = frame[FILES["bike"][3].split()], frame.cnt.to_numpy(float), 8 * WEEK
    fixed, updated = (Regressor().fit_conformalize(X[:first], y[:first]) for _ in range(2))
    bounds = []
    for start in range(first, len(y), WEEK):
        week = slice(start, start + WEEK)
        bounds.append(updated.predict_interval(X[week])[1])
        updated.update(X[week], y[week])
    quarter = (4 * frame.yr + (frame.mnth - 1) // 3 + 1).to_numpy()[first:]
    rows = []
    for name, found in (
        ("fixed", fixed.predict_interval(X[first:])[1]),
        ("updated", np.vstack(bounds)),
    ):
        shares = metrics.coverage_by_group(y[first:], found, quarter).coverage
        score = metrics.interval_score(y[first:], found, 0.9)[0]
        rows.append([name, *(f"{share:.3f}" for share in shares), f"{score:.0f}"])
    return markdown(["quarter", *map(str, np.unique(quarter)), "interval score"], rows)


def growth(rng: np.random.Generator, n: int) -> tuple[pd.DataFrame, np.ndarray]:
    age, boy = rng.uniform(0, 18, n), rng.integers(2, size=n)
    median = (
        3.4 + 6 * (1 - np.exp(-2 * age)) + 1.7 * age + (24 + 8 * boy) / (1 + np.exp(6 - age / 2))
    )
    weight = median * np.exp((0.11 + 0.004 * age) * rng.normal(size=n))
    return pd.DataFrame({"age": age, "boy": boy}), weight


def dose(rng: np.random.Generator, n: int) -> tuple[pd.DataFrame, np.ndarray]:
    X = pd.DataFrame(rng.normal(size=(n, 4))).add_prefix("x").assign(dose=rng.uniform(0, 1, n))
    return X, (X.x0 + X.x1 * X.x2 / 2 - 1.5 * np.log(X.dose + 0.002)).to_numpy() + rng.normal(
        size=n
    )


def threshold(rng: np.random.Generator, n: int) -> tuple[pd.DataFrame, np.ndarray]:
    X = pd.DataFrame(rng.normal(size=(n, 5))).add_prefix("x")
    mean = 4 * np.tanh(8 * (X.x0 - 0.5)) + np.exp(X.x1)
    return X, (mean + np.where(X.x2 > 1.7, 2.5, 1) * rng.standard_t(5, size=n)).to_numpy()


def bands(arguments: Namespace) -> str:
    """3,000 rows alone. Each band holds 2% of 50,000 new rows."""
    rows = []
    for law in (growth, dose, threshold):
        worst = []
        for repeat in range(3 if arguments.quick else 10):
            rng = np.random.default_rng(repeat)
            cp, (X, y) = Regressor().fit_conformalize(*law(rng, 3000)), law(rng, 50_000)
            worst.append(metrics.worst_bands(y, cp.predict_interval(X)[1], X).coverage.min())
        rows.append([law.__name__, harness.mean_and_error(worst), f"{min(worst):.3f}"])
    return markdown(["law", "the worst band", "in the worst repeat"], rows)


def few_rows(arguments: Namespace) -> str:
    """Coverage, and the score over that at 30 rows. Each site in turn is the new one."""
    rows, sizes, data = [], (0, 3, 9, 10, 30), str(arguments.data)
    for table in draws.TABLES:
        repeats = range(len(draws.targets(table, 30, data)))
        found = [[_few(table, size, repeat, data) for repeat in repeats] for size in sizes]
        coverage, score = (np.mean([[r[k] for r in one] for one in found], 1) for k in found[0][0])
        rows.append(
            [
                table,
                *(f"{c:.2f}; {s / score[-1]:.2f}" for c, s in zip(coverage, score, strict=True)),
            ]
        )
    return markdown(["table", *(f"{size} rows" for size in sizes)], rows)


def _lent(table: str, site: str, data: str) -> list[fq.Summary]:
    return [draws.summary(table, s, "real", data) for s in draws.sites_of(table, data) if s != site]


def _few(table: str, size: int, repeat: int, data: str) -> dict[str, float]:
    site, rows, test = draws.draw(table, 30, repeat, data)
    cp, classes = draws.estimator(table, data), draws.classes_of(table, data)
    cp.fit_conformalize(*rows.take(slice(size)), sources=_lent(table, site, data), site=site)
    return draws.measure(
        test, (cp.predict_set if classes else cp.predict_interval)(test.X)[1], classes
    )


def around_a_classifier(arguments: Namespace) -> str:
    """Set size over split conformal's. The model learns from 60 other rows of the site."""
    models = {
        "logistic": make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression(C=0.3)),
        "forest": RandomForestClassifier(40, random_state=0),
    }
    rows, data = [], str(arguments.data)
    for table, size in (
        ("heart", 30),
        ("heart", 120),
        ("ham10000", 30),
        ("ham10000", 120),
        ("ham10000", 400),
    ):
        for name, model in models.items():
            repeats = range(6 if arguments.quick else 24)
            found = np.array([_sets(table, size, repeat, model, data) for repeat in repeats]).T
            ratios = ("{:.3f} ± {:.3f}".format(*paired_ratio(one, found[0])) for one in found[1:])
            rows.append([f"{table}, {size} rows, {name}", *ratios])
    return markdown(["case", "with sources", "alone"], rows)


def _sets(table: str, size: int, repeat: int, model, data: str) -> list[float]:
    site, rows, test = draws.draw(table, size + 60, repeat, data)
    classes, X = draws.classes_of(table, data), pd.concat([rows.X, test.X])
    numbers = pd.get_dummies(X).to_numpy(float)
    model = (model if len(set(rows.y[:60])) > 1 else DummyClassifier()).fit(
        numbers[:60], rows.y[:60]
    )
    given = pd.DataFrame(model.predict_proba(numbers[60:]), columns=model.classes_)
    given, sizes = given.reindex(columns=classes, fill_value=0.0).to_numpy(), []
    for method, sources in (("split", []), ("pfcp", _lent(table, site, data)), ("pfcp", [])):
        cp = Classifier(method=method, classes=classes).fit_conformalize(
            *rows.take(slice(60, None)), predictions=given[:size], sources=sources, site=site
        )
        sizes.append(metrics.mean_size(cp.predict_set(test.X, predictions=given[size:])[1])[0])
    return sizes


def pooled(arguments: Namespace) -> str:
    """The interval score over that of the best of six models on all sites' rows."""
    rows, data = [], str(arguments.data)
    for table in REGRESSIONS:
        cells = []
        for size in (30, 120, 1000):
            if not draws.targets(table, size, data):
                cells.append("")
                continue
            repeats = range(3 if arguments.quick else 27)  # a draw may leave only 58 test rows
            ours = [draws.one_repeat(table, size, r, "real", data)["score"] for r in repeats]
            theirs = np.array([_pooled(table, size, r, data) for r in repeats])
            cells.append(
                "{:.2f} ± {:.2f}".format(*paired_ratio(ours, theirs[:, theirs.mean(0).argmin()]))
            )
        rows.append([table, *cells])
    return markdown(["table", "30 rows", "120 rows", "1,000 rows"], rows)


def _pooled(table: str, size: int, repeat: int, data: str) -> list[float]:
    """Each model has a site column. A third of the target's rows, or 19, set its two limits."""
    from lightgbm import LGBMRegressor
    from sklearn.linear_model import RidgeCV

    site, rows, test = draws.draw(table, size, repeat, data)
    others = {s: draws.lent_rows(table, s, data) for s in draws.sites_of(table, data) if s != site}
    parts = [*others.items(), (site, rows), (site, test)]
    X = pd.get_dummies(pd.concat([one.X.assign(site=name) for name, one in parts])).astype(float)
    X, y = X.fillna(X.median()).to_numpy(), np.concatenate([one.y for _, one in parts])
    end = len(y) - len(test.y)
    start, scores = end - max(size // 30 * 10 - 1, 19), []
    trees = partial(LGBMRegressor, n_estimators=150, n_jobs=1, verbose=-1)
    linear = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-1, 3, 9)))
    for model in (
        linear,
        trees(num_leaves=4, learning_rate=0.04),
        trees(num_leaves=16, learning_rate=0.08),
    ):
        for power in (1, 0.5) if y.min() >= 0 else (1,):
            point = model.fit(X[:start], y[:start] ** power).predict(X[start:])
            errors, new = (
                np.sort(y[start:end] ** power - point[: end - start]),
                point[end - start :],
            )
            outside = (len(errors) + 1) // 20
            ends = np.column_stack([new + errors[outside - 1], new + errors[-outside]])
            ends = ends if power == 1 else ends.clip(0) ** 2
            scores.append(metrics.interval_score(test.y, ends, 0.9)[0])
    return scores


def speed(arguments: Namespace) -> str:
    """CPU time to predict 20,000 rows around LightGBM, over that of MAPIE's split method."""
    from lightgbm import LGBMRegressor
    from mapie.regression import SplitConformalRegressor

    rng, rows = np.random.default_rng(0), []
    model, new = LGBMRegressor(n_jobs=1, verbose=-1).fit(*dose(rng, 2000)), dose(rng, 20_000)[0]
    lent = [Regressor(model).summarize(*dose(rng, 300), site=str(j)) for j in range(8)]
    for size in (120, 1000):
        X, y = dose(rng, size)
        ours = Regressor(model).fit_conformalize(X, y, sources=lent, site="target")
        times = np.empty((5, 2))
        for repeat, j in np.ndindex(times.shape):
            cp = SplitConformalRegressor(model).conformalize(X, y) if j else ours
            start = time.process_time()
            cp.predict_interval(new)
            times[repeat, j] = time.process_time() - start
        rows.append([size, f"{np.divide(*times.min(axis=0)):.1f}"])
    return markdown(["the site's rows", "time over MAPIE's"], rows)


PARTS = {
    part.__name__: part
    for part in (through_time, bands, few_rows, around_a_classifier, pooled, speed)
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="run only this")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in arguments.part or PARTS:
        print(PARTS[part](arguments), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
