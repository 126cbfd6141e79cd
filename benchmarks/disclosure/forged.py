"""A coordinator who knows one person's columns, and spends every answer on that person's outcome.

The requests sweep a plane past the person, and the attacker looks for the step in the total score.
"""

import math

import numpy as np
from scipy.special import ndtr

import fedquantile as fq
from benchmarks.disclosure.sites import site_of
from fedquantile.disclosure.messages.totals import Query, Question, Request
from fedquantile.quantile.totals.contribution import Contribution, counts_label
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
        forged_query(
            study,
            np.column_stack([heights, np.full((3, 2), steep / narrow * 0.7)]),
            centre=rows[COLUMNS].to_numpy()[0],
            whitener=np.diag(narrow / spreads),
            **{"bound": 1.0, **claims},
        )
        for heights in swept.reshape(-1, 3)
    ]
    ask = _asking(rows, study, policy, seed, alone=alone, counted=True)
    # The quietest answers are the first, so they should span the range.
    order = np.argsort(np.arange(len(queries)) % 4, kind="stable")
    scores = np.empty((len(queries), 3))
    for k in order:
        scores[k] = ask(queries[k])[0]["score"][:, 0] / queries[0].bound ** 0.5
    return rows.y.iloc[0], _step_in(swept, scores.ravel(), whole.y), whole.y.median()


def singled_out(rows, whole, policy, seed, *, by, counted, binary):
    """Asks about one person alone, with the sites' counts or before there are any.

    That is the only person in a `level`, or the only one in whom two common columns `differ`.
    """
    truth = float(seed % 2) if binary else rows.y.iloc[0]
    first, common = np.arange(len(rows)) == 0, np.arange(len(rows)) % 2.0
    rows = rows[["y"]].assign(a=first + common * (by == "differ"), b=common)
    rows["y"] = np.where(first, truth, rows.y > whole.y.median() if binary else rows.y)
    models = {"m": {"family": "logistic" if binary else "quantile"}}
    columns = [fq.Column("a"), fq.Column("b")]
    study = fq.Study(outcome="y", columns=columns, site_intercepts=False, models=models)
    ask = _asking(rows, study, policy, seed, alone=False, counted=counted)
    whitener = np.array([[10.0, 0], [-10.0 * (by == "differ"), 0.01]])
    metric = {"centre": np.zeros(2), "whitener": whitener, "bound": 101.1}
    if binary:
        # With a chance near 0, the person's score and its square are both the outcome.
        query = forged_query(study, np.array([[0.0, -2.0, 0.0]]), **metric)
        totals = [ask(query) for _ in range(policy.max_answers)]
        seen = [(sums["score"][0, 1] / 10 + sums["meat"][0, 1, 1] / 100) / 2 for sums, _ in totals]
        return truth, np.average(seen, weights=[1 / (v + 1e-4) for _, v in totals]) > 0.5, 0.0
    values, counts = np.unique(whole.y, return_counts=True)
    logs = np.log(counts)
    for _ in range(policy.max_answers):
        # Each answer's planes pass through the quartiles of what is believed so far.
        chances = np.exp(logs - logs.max())
        heights = np.quantile(values, [0.25, 0.5, 0.75], weights=chances, method="inverted_cdf")
        planes = np.column_stack([np.full(3, 160.0), (heights - 160) / 10, np.zeros(3)])
        sums, variance = ask(forged_query(study, planes, **metric))
        apart = (values[:, None] - heights) / WIDTH
        misses = np.square(sums["score"][:, 1] / 10 - ndtr(apart) + 0.5)
        misses += np.square(sums["curvature"][:, 1, 1] / 100 - np.exp(-np.square(apart) / 2))
        logs -= misses.sum(axis=1) / (2 * variance + 0.02)
    near = np.abs(values[:, None] - values) <= 2.5
    return truth, values[(near @ np.exp(logs - logs.max())).argmax()], whole.y.median()


def forged_query(study, planes, **fields):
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


def _asking(rows, study, policy, seed, *, alone, counted):
    """From a query to its blocks and the variance of their noise. Row 0 may be a site `alone`."""
    hospital = np.arange(len(rows)) % HOSPITALS
    hospital[0] = HOSPITALS * alone
    sites = [site_of(own, study, policy, seed, str(k)) for k, own in rows.groupby(hospital)]
    roster, counts, earlier = tuple(site.member for site in sites), None, []

    def ask(query):
        nonlocal counts
        number, exact = len(earlier) + 1, policy.allow_unsmoothed_rounds
        question = Question(number=number, queries=(query,), exact=exact)
        request = Request(study=None, question=question, roster=roster)
        if counted and counts is None:
            counts = sum(Contribution(site, request, "").counts() for site in sites)
        log = {"uncounted": earlier, "counted": len(earlier)}
        parts = [Contribution(s, request, str(number), counts, **log).sums() for s in sites]
        earlier.append(counts_label(request))
        (_, variance), total = np.split(sum(parts), [2])
        sums = {}
        for name, block in blocks(query, SumsKind.of(study.plan[0], False)).items():
            taken, total = np.split(total, [math.prod(block.shape)])
            sums[name] = taken.reshape(block.shape)
        return sums, variance

    return ask


def _step_in(swept, scores, known):
    """The posterior median, given the `known` outcomes of others. The rest is a smooth trend."""
    values, counts = np.unique(known, return_counts=True)
    trend = np.vander((swept - swept.mean()) / swept.std(), 2)
    rest = np.eye(len(swept)) - trend @ np.linalg.pinv(trend)
    steps = ndtr((values[:, None] - swept) / WIDTH) @ rest
    fits = [np.square(rest @ scores - size * steps).sum(axis=1) for size in (0.25, 0.5, 1)]
    chances = counts * ((fits / np.min(fits)) ** (-len(swept) / 2)).sum(axis=0)
    return np.quantile(values, 0.5, weights=chances, method="inverted_cdf")
