"""The results as Markdown. `Results` maps a set, then a method, to its repeats' measures."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from benchmarks.conformal.cases import CONDITIONAL, DEFAULT, GLCP, PFCP, peers_of
from benchmarks.conformal.ours import LEVEL
from benchmarks.harness import markdown, mean_and_error
from fedquantile import metrics
from fedquantile.conformal.ranks import conformal_rank

Results = dict[str, dict[str, list[dict]]]

PUBLISHED = {"BIO": 0.0199, "BIKE": 0.0193, "STAR": 0.0244, "CONCRETE": 0.0238}
POOL_ROWS = {"BIO": 3300, "BIKE": 2098, "CRIME": 500, "STAR": 827, "CONCRETE": 250}


def column(repeats: Sequence[dict], measure: str) -> np.ndarray:
    if measure == "coverage":
        return np.array([sum(one["covered"]) / sum(one["rows"]) for one in repeats])
    return np.array([one[measure] for one in repeats], dtype=float)


def _by_cluster(repeats: Sequence[dict], key: str) -> np.ndarray:
    clusters = max(len(one[key]) for one in repeats)
    return np.array([np.pad(one[key], (0, clusters - len(one[key]))) for one in repeats])


def miscoverage(repeats: Sequence[dict], measure=metrics.miscoverage) -> float:
    covered, rows = _by_cluster(repeats, "covered"), _by_cluster(repeats, "rows")
    return measure(covered / np.maximum(rows, 1), LEVEL, rows=rows)


def perfect_miscoverage(name: str, repeats: Sequence[dict]) -> str:
    """What exactly right intervals, the same in every repeat, would score on the set's fixed pool.

    Repeats reuse the pool's rows, so each cluster's binomial error never averages out.
    """
    if name not in POOL_ROWS:
        return ""
    rows = _by_cluster(repeats, "rows").sum(axis=0)
    shares, error = rows / rows.sum(), 0.0
    for share, size in zip(shares, np.maximum(np.round(shares * POOL_ROWS[name]), 1), strict=True):
        hits = np.arange(size + 1)
        error += share * stats.binom.pmf(hits, size, LEVEL) @ np.abs(hits / size - LEVEL)
    return f"{error:.3f}"


def best_peer(name: str, methods: dict[str, list[dict]]) -> str:
    """Chosen on the reported scores themselves, which favours the peers.

    A set's size, unlike the interval score, does not punish a miss: those peers must cover.
    """

    def covers(method: str) -> bool:
        coverage = column(methods[method], "coverage")
        return coverage.mean() + 3 * stats.sem(coverage) >= LEVEL

    names = [method for method in (*peers_of(name), CONDITIONAL) if method in methods]
    if name == "DERMA":
        names = list(filter(covers, names)) or names
    return min(
        names, key=lambda method: np.nan_to_num(column(methods[method], "score").mean(), nan=np.inf)
    )


def _figure(values: np.ndarray) -> str:
    if not np.isfinite(values).all():
        return "∞"
    return mean_and_error(values, 1 if values.mean() > 20 else 2 if values.mean() > 1.5 else 3)


def _row(name: str, repeats: Sequence[dict]) -> list[str]:
    return [
        _figure(column(repeats, "coverage")),
        f"{miscoverage(repeats):.4f}",
        f"{miscoverage(repeats, metrics.per_repeat_miscoverage):.3f}",
        _figure(column(repeats, "size")),
        "" if name.startswith("DERMA") else _figure(column(repeats, "score")),
    ]


def comparison(results: Results) -> str:
    """One line for each set and method. Of the peers, the best and MAPIE's conditional one."""
    rows = []
    for name, methods in results.items():
        best = best_peer(name, methods)
        shown = [method for method in methods if method not in peers_of(name) or method == best]
        for method in shown:
            label = f"{method} (best peer)" if method == best else method
            first = f"{name} ({len(methods[method])})" if method == shown[0] else ""
            rows.append([first, label, *_row(name, methods[method])])
    header = ["set (repeats)", "method", "coverage", "miscoverage", "per repeat", "size"]
    return markdown([*header, "interval score"], rows)


def grid(results: Results) -> str:
    """Coverage / miscoverage, a set to a line."""
    methods = list(next(iter(results.values())))
    rows = [
        [name, *(f"{column(r, 'coverage').mean():.3f} / {miscoverage(r):.3f}" for r in by.values())]
        for name, by in results.items()
    ]
    return markdown(["setting", *methods], rows)


def curve(lines: dict[str, dict[int, list[dict]]]) -> str:
    """Interval score / miscoverage by the number of sources."""
    counts = sorted({count for line in lines.values() for count in line})

    def cell(repeats: Sequence[dict] | None) -> str:
        return (
            f"{column(repeats, 'score').mean():#.3g} / {miscoverage(repeats):.3f}"
            if repeats
            else ""
        )

    rows = [[name, *(cell(line.get(count)) for count in counts)] for name, line in lines.items()]
    return markdown(["sources", *map(str, counts)], rows)


def ratio(first: np.ndarray, second: np.ndarray) -> str:
    """Of the means, with the standard error of paired repeats."""
    value = first.mean() / second.mean()
    return mean_and_error(value + (first - value * second) / second.mean())


def against(fast: Results, glcp: Results, slow: Results) -> str:
    """The default's miscoverage and score beside others', each pair on the same repeats."""
    misses, scores = [], []
    for name, methods in fast.items():
        figures = [
            f"{miscoverage(repeats):.4f} ({len(repeats)})"
            for repeats in (methods[DEFAULT], glcp[name][DEFAULT], glcp[name][GLCP])
        ]
        others = [PUBLISHED.get(name, ""), perfect_miscoverage(name, methods[DEFAULT])]
        misses.append([name, figures[0], *others, *figures[1:]])
        pairs = ((slow[name], PFCP), (methods, best_peer(name, methods)), (slow[name], CONDITIONAL))
        cells = [
            f"{ratio(column(r[DEFAULT], 'score'), column(r[m], 'score'))} ({len(r[m])})"
            for r, m in pairs
        ]
        scores.append([name, *cells])
    first = markdown(
        [
            "miscoverage (repeats)",
            "default",
            "published PFCP",
            "perfect intervals",
            "default",
            "GLCP",
        ],
        misses,
    )
    header = ["default's score over (repeats)", "PFCP's", "best peer's", "MAPIE conditional's"]
    return f"{first}\n\n{markdown(header, scores)}"


def coverage_test(results: Results) -> str:
    """Two-sided t tests of the default's coverage against rank/(n+1), with Bonferroni's bound."""
    found = {}
    for name, methods in results.items():
        n = methods[DEFAULT][0]["calibration_rows"]
        expected = conformal_rank(LEVEL, n) / (n + 1)
        found[name] = stats.ttest_1samp(column(methods[DEFAULT], "coverage"), expected).pvalue
    worst, limit = min(found, key=found.get), 0.01 / len(found)
    return (
        f"The default's coverage is {'' if found[worst] >= limit else 'not '}consistent with "
        f"rank/(n+1): the least of {len(found)} p-values is {found[worst]:.2g} ({worst}), and a 1% "
        f"false-alarm rate over all of them allows {limit:.2g}."
    )


def uneven(results: dict[str, list[dict]]) -> str:
    """The default's interval score over split conformal's, averaged over a table's targets."""
    rows = []
    for name, repeats in results.items():
        ours, plain = (
            np.array([[site[method] for site in one.values()] for one in repeats])
            for method in ("default", "split")
        )
        scale = plain[:, :, 1].mean(axis=0)
        by_target = ours[:, :, 1].mean(axis=0) / scale
        overall = ratio(*((part[:, :, 1] / scale).mean(axis=1) for part in (ours, plain)))
        coverage = mean_and_error(ours[:, :, 0].mean(axis=1))
        spread = f"{by_target.min():.3f} to {by_target.max():.3f}"
        rows.append([name, len(scale), coverage, overall, spread])
    return markdown(["table", "targets", "coverage", "score / split's", "by target"], rows)


def distances(results: dict[str, list[dict]]) -> str:
    names = next(iter(results.values()))[0]
    rows = [[n, *(mean_and_error(one[n] for one in r) for r in results.values())] for n in names]
    return markdown(["mean over x", *results], rows)


def seconds(results: Results) -> str:
    """The median CPU seconds of a repeat: summaries or rounds, fit, calibration and prediction."""
    rows = [
        [method, *(f"{np.median(column(r[method], 'seconds')):.2f}" for r in results.values())]
        for method in (DEFAULT, PFCP)
    ]
    return markdown(["CPU seconds", *results], rows)
