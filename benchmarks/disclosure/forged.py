"""A coordinator who knows one person's columns, and spends every answer on that person's outcome.

The requests sweep a plane past the person, and the attacker looks for the step in the total score.
"""

import math

import numpy as np
from scipy.special import ndtr

import fedquantile as fq
from benchmarks.disclosure.sites import site_of
from fedquantile.disclosure.messages.totals import Query, Question, Request
from fedquantile.quantile.totals.answering import Contribution, counts_label
from fedquantile.quantile.totals.sums import SumsKind, blocks

COLUMNS, HOSPITALS, WIDTH = ["age", "delay"], 5, 2.0
# `narrow` puts other people so many spreads from the centre, and `steep` so far from the plane.
FORGERIES = {
    "slopes of a million": {"narrow": 1, "steep": 1e6, "alone": False},
    "the same, at a site of one": {"narrow": 1, "steep": 1e6, "alone": True},
    "a metric that isolates a site of one": {"narrow": 1e3, "steep": 0, "alone": True},
    "both, just within what sites accept": {"narrow": 0.6, "steep": 60, "alone": True},
    "a false mean weight that isolates a site of one": {
        "narrow": 100,
        "steep": 0,
        "alone": True,
        "bound": 1e6,
        "unit_weight": 1e-3,
        "repeats": 10.0,
        "heavy": 10.0,
    },
}


def forged_requests(rows, whole, policy, seed, *, narrow, steep, alone, **claims):
    columns = tuple(map(fq.Column, COLUMNS))
    study = fq.Study(outcome="y", columns=columns, site_intercepts=False)
    # No one else has just this person's columns.
    rows = rows[[*COLUMNS, "y"]].assign(age=rows.age + 0.3 * (np.arange(len(rows)) == 0))
    swept, spreads = np.linspace(100, 220, 3 * policy.max_answers), whole[COLUMNS].std().to_numpy()
    queries = [
        _query(
            study,
            np.column_stack([heights, np.full((3, 2), steep / narrow * 0.7)]),
            centre=rows[COLUMNS].to_numpy()[0],
            whitener=np.diag(narrow / spreads),
            **{"bound": 1.0, **claims},
        )
        for heights in swept.reshape(-1, 3)
    ]
    totals = _totals(rows, study, queries, policy, seed, alone=alone, counted=True)
    scores = np.concatenate([sums["score"][:, 0] for sums, _ in totals]) / queries[0].bound ** 0.5
    return rows.y.iloc[0], _step_in(swept, scores, whole.y), whole.y.median()


def only_one_in_a_level(rows, whole, policy, seed, *, counted, binary):
    """Asks about that level alone, with the sites' counts of it or before there are any."""
    truth = float(seed % 2) if binary else rows.y.iloc[0]
    first = np.arange(len(rows)) == 0
    rows = rows[["y"]].assign(rare=first * 1.0)
    rows["y"] = np.where(first, truth, rows.y > whole.y.median() if binary else rows.y)
    models = {"m": {"family": "logistic" if binary else "quantile"}}
    study = fq.Study(outcome="y", columns=[fq.Column("rare")], site_intercepts=False, models=models)
    swept = np.linspace(100, 220, 3 * policy.max_answers)
    planes = np.column_stack([np.full(len(swept), 160.0), (swept - 160) / 10]).reshape(-1, 3, 2)
    if binary:
        # With a chance near 0, the person's score and its square are both the outcome.
        planes = np.tile([[[0.0, -2.0]]], (policy.max_answers, 1, 1))
    metric = {"centre": np.zeros(1), "whitener": np.array([[10.0]]), "bound": 101.0}
    queries = [_query(study, each, **metric) for each in planes]
    totals = _totals(rows, study, queries, policy, seed, alone=False, counted=counted)
    if not binary:
        scores = np.concatenate([sums["score"][:, 1] / 10 for sums, _ in totals])
        return truth, _step_in(swept, scores, whole.y), whole.y.median()
    seen = [(sums["score"][0, 1] / 10 + sums["meat"][0, 1, 1] / 100) / 2 for sums, _ in totals]
    return truth, np.average(seen, weights=[1 / (v + 1e-9) for _, v in totals]) > 0.5, 0.0


def _query(study, planes, **fields):
    widths, terms = np.full(len(planes), WIDTH), np.ones(len(study.columns))
    return Query(
        model=study.plan[0].name,
        columns=tuple(study.columns),
        quantiles=0.5 + 1e-4 * np.arange(len(planes)),
        planes=planes,
        marginal=planes[:, 0],
        scales=widths,
        widths=widths,
        windows=widths,
        spread=1.0,
        column_centre=0 * terms,
        column_spread=terms,
        **{"unit_weight": 1.0, **fields},
    )


def _totals(rows, study, queries, policy, seed, *, alone, counted):
    """For each query, its blocks and the variance of their noise. Row 0 may be a site `alone`."""
    hospital = np.arange(len(rows)) % HOSPITALS
    hospital[0] = HOSPITALS * alone
    sites = [site_of(own, study, policy, seed, str(k)) for k, own in rows.groupby(hospital)]
    roster, counts, found = tuple(site.member for site in sites), None, []
    for number, query in enumerate(queries, 1):
        question = Question(number=number, queries=(query,), exact=policy.allow_unsmoothed_rounds)
        request = Request(study=None, question=question, roster=roster)
        if counted and counts is None:
            counts = sum(Contribution(site, request, "").counts() for site in sites)
        earlier = [counts_label(request)] * (number - 1)
        parts = (Contribution(s, request, str(number), counts, uncounted=earlier) for s in sites)
        (_, variance), total = np.split(sum(part.sums() for part in parts), [2])
        sums = {}
        for name, block in blocks(query, SumsKind.of(study.plan[0], False)).items():
            taken, total = np.split(total, [math.prod(block.shape)])
            sums[name] = taken.reshape(block.shape)
        found.append((sums, variance))
    return found


def _step_in(swept, scores, known):
    """The posterior median, given the `known` outcomes of others. The rest is a smooth trend."""
    values, counts = np.unique(known, return_counts=True)
    trend = np.vander((swept - swept.mean()) / swept.std(), 2)
    rest = np.eye(len(swept)) - trend @ np.linalg.pinv(trend)
    steps = ndtr((values[:, None] - swept) / WIDTH) @ rest
    fits = [np.square(rest @ scores - size * steps).sum(axis=1) for size in (0.25, 0.5, 1)]
    chances = counts * ((fits / np.min(fits)) ** (-len(swept) / 2)).sum(axis=0)
    return np.quantile(values, 0.5, weights=chances, method="inverted_cdf")
