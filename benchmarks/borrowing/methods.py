"""The methods, each from a case to its coverage and score, through the public classes."""

from dataclasses import replace

import numpy as np

import fedquantile as fq
from benchmarks.borrowing.cases import Case, Rows, joined
from fedquantile import metrics

LEVEL = 0.9
_summaries: dict[tuple, fq.Summary] = {}


def measure(case: Case, regions: np.ndarray) -> dict[str, float]:
    """Coverage, and the interval score or the sets' mean size; exact where the law is known."""
    if case.law is not None:
        lower, upper = regions.reshape(-1, 2).T
        score = case.law.interval_score(lower, upper, LEVEL).mean()
        return {"coverage": case.law.coverage(lower, upper).mean(), "score": score}
    if case.classes:
        coverage = metrics.coverage(case.test.y, regions, classes=case.classes)[0]
        return {"coverage": coverage, "score": metrics.mean_size(regions)[0]}
    score = metrics.interval_score(case.test.y, regions, LEVEL)[0]
    return {"coverage": metrics.coverage(case.test.y, regions)[0], "score": score}


def ours(case: Case) -> dict[str, float]:
    for site, rows in case.sources.items():
        if (case.lenders, site) not in _summaries:
            _summaries[case.lenders, site] = _predictor(case).summarize(*rows, site=site)
    sources = [_summaries[case.lenders, site] for site in case.sources]
    cp = _predictor(case).fit(*case.fitting, sources=sources, site=case.site)
    cp.conformalize(*case.calibration)
    regions = (cp.predict_set if case.classes else cp.predict_interval)(case.test.X)[1]
    return measure(case, regions)


def alone(case: Case) -> dict[str, float]:
    return ours(replace(case, sources={}))


def pooled(case: Case) -> dict[str, float]:
    """The same learners on all sites' rows, with the site as a column, calibrated at the target."""

    def at(site: str, rows: Rows) -> Rows:
        return Rows(rows.X.assign(site=site), rows.y)

    everyone = {**case.sources, case.site: case.fitting}
    return alone(
        replace(
            case,
            fitting=joined(*(at(site, rows) for site, rows in everyone.items())),
            calibration=at(case.site, case.calibration),
            test=at(case.site, case.test),
        )
    )


def mapie(case: Case) -> dict[str, dict[str, float]]:
    from benchmarks.borrowing.peers import mapie_regions

    return {name: measure(case, found) for name, found in mapie_regions(case, LEVEL).items()}


def paper(case: Case) -> dict[str, float]:
    from benchmarks.borrowing.paper import paper_regions

    return measure(case, paper_regions(case))


def _predictor(case: Case):
    if case.classes:
        return fq.PersonalizedConformalClassifier(confidence_level=LEVEL, classes=case.classes)
    return fq.PersonalizedConformalRegressor(confidence_level=LEVEL)
