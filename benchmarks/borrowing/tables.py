"""The benchmark's Markdown tables. Results are {set: {method: [one dict a repeat]}}."""

import numpy as np

from benchmarks.harness import markdown

CLEAR_GAP = 0.03  # of the best alone, and at least two standard errors


def scores(runs: list[dict]) -> np.ndarray:
    return np.array([run["score"] for run in runs])


def figure(values: np.ndarray) -> str:
    mean = values.mean()
    digits = max(0, 2 - int(np.floor(np.log10(mean)))) if 0 < mean < np.inf else 0
    error = f" ± {_error(values):,.{digits}f}" if len(values) > 1 else ""
    return f"{mean:,.{digits}f}{error}"


def ratio(top: np.ndarray, bottom: np.ndarray) -> str:
    """The ratio of the means over the repeats that both have, with its paired standard error."""
    count = min(len(top), len(bottom))
    top, bottom = top[:count], bottom[:count]
    value = top.mean() / bottom.mean()
    if count == 1:
        return f"{value:.3f}"
    return f"{value:.3f} ± {_error(top - value * bottom) / bottom.mean():.3f}"


def best_mapie(methods: dict) -> tuple[str, list[dict]]:
    """Chosen after the fact, on the test rows, which favours MAPIE."""
    runs = methods["mapie"]
    always = [name for name in runs[0] if all(name in run for run in runs)]
    by_name = {name: [run[name] for run in runs] for name in always}
    return min(by_name.items(), key=lambda item: scores(item[1]).mean())


def best_alone(methods: dict) -> np.ndarray:
    return min(scores(methods["alone"]), scores(best_mapie(methods)[1]), key=np.mean)


def gap_closed(methods: dict) -> float | None:
    """None where the pooled rows are not clearly better than the best alone."""
    limit = scores(methods["pooled"])
    alone, ours = best_alone(methods)[: len(limit)], scores(methods["ours"])[: len(limit)]
    gap = alone - limit
    if gap.mean() < max(CLEAR_GAP * alone.mean(), 2 * _error(gap)):
        return None
    return float((alone - ours).mean() / gap.mean())


def comparison(results: dict) -> str:
    header = ["set", "repeats", "ours", "ours alone", "LightGBM and MAPIE"]
    header += ["pooled / best alone (repeats)", "ours / best alone", "gap closed", "our coverage"]
    rows = []
    for name, methods in results.items():
        peer, runs = best_mapie(methods)
        ours, limit, gap = scores(methods["ours"]), scores(methods["pooled"]), gap_closed(methods)
        rows.append(
            [
                name,
                len(ours),
                figure(ours),
                figure(scores(methods["alone"])),
                f"{figure(scores(runs))} ({peer})",
                f"{ratio(limit, best_alone(methods))} ({len(limit)})",
                ratio(ours, best_alone(methods)),
                "no gap" if gap is None else f"{gap:.0%}",
                f"{np.mean([run['coverage'] for run in methods['ours']]):.3f}",
            ]
        )
    return markdown(header, rows)


def against_paper(results: dict) -> str:
    rows = []
    for name, methods in results.items():
        if paper := methods.get("paper"):
            ours = scores(methods["ours"])
            rows.append([name, len(paper), figure(scores(paper)), ratio(ours, scores(paper))])
    return markdown(["set", "repeats", "the paper's PFCP", "ours / PFCP"], rows)


def bad_sources(results: dict) -> str:
    rows = [
        [name, len(methods["noise"])]
        + [
            ratio(scores(methods[how]), scores(methods["alone"])) if how in methods else ""
            for how in ("noise", "units")
        ]
        for name, methods in results.items()
        if "noise" in methods
    ]
    return markdown(["set", "repeats", "all noise / alone", "all in other units / alone"], rows)


def overall(results: dict) -> str:
    gaps = [gap for methods in results.values() if (gap := gap_closed(methods)) is not None]
    gains = [
        1 - scores(methods["ours"]).mean() / best_alone(methods).mean()
        for name, methods in results.items()
        if name.endswith(", 120")
    ]
    worst = max(
        (scores(runs).mean() / scores(methods["alone"][: len(runs)]).mean(), name, how)
        for name, methods in results.items()
        for how in ("ours", "noise", "units")
        if (runs := methods.get(how))
    )
    rows = [["greatest ratio to ours alone", "{:.3f} ({}: {})".format(*worst)]]
    if gaps:
        closed = f"{np.minimum(gaps, 1).mean():.0%}"
        rows.append([f"gap closed, each at most 100%, over the {len(gaps)} sets with one", closed])
    if gains:
        rows.append(["gain on the best alone, real sites, 120 rows", f"{np.mean(gains):.1%}"])
    return markdown(["measure", "value"], rows)


def _error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.nan
