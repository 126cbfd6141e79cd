"""A coordinator who knows one person's columns, and spends every answer on that person's outcome.

The requests sweep a plane past the person, and the attacker looks for the step in the total score.
"""

import math
from itertools import takewhile

import numpy as np
from scipy.special import ndtr

import fedquantile as fq
from benchmarks.disclosure.sites import site_of
from fedquantile.disclosure.messages.totals import Query, Question, Request
from fedquantile.quantile.totals.answering import Contribution
from fedquantile.quantile.totals.sums import SumsKind, blocks

COLUMNS, HOSPITALS, WIDTH = ["age", "delay"], 5, 2.0
# `narrow` puts other people so many spreads from the centre, and `steep` so far from the plane.
FORGERIES = {
    "slopes of a million": {"narrow": 1, "steep": 1e6, "alone": False},
    "the same, at a site of one": {"narrow": 1, "steep": 1e6, "alone": True},
    "a metric that isolates a site of one": {"narrow": 1e3, "steep": 0, "alone": True},
    "both, just within what sites accept": {"narrow": 0.6, "steep": 60, "alone": True},
}


def forged_requests(rows, whole, policy, seed, *, narrow, steep, alone):
    columns = tuple(map(fq.Column, COLUMNS))
    study = fq.Study(outcome="y", columns=columns, site_intercepts=False)
    # No one else has just this person's columns.
    rows = rows[[*COLUMNS, "y"]].assign(age=rows.age + 0.3 * (np.arange(len(rows)) == 0))
    hospital = np.arange(len(rows)) % HOSPITALS
    hospital[0] = HOSPITALS * alone
    sites = [site_of(own, study, policy, seed, str(k)) for k, own in rows.groupby(hospital)]
    roster, spreads = tuple(site.member for site in sites), whole[COLUMNS].std().to_numpy()
    swept, scores = np.linspace(100, 220, 3 * policy.max_answers), []
    for number, heights in enumerate(swept.reshape(-1, 3)):
        widths = np.full(3, WIDTH)
        query = Query(
            model=study.plan[0].name,
            columns=columns,
            quantiles=np.array([0.4999, 0.5, 0.5001]),
            centre=rows[COLUMNS].to_numpy()[0],
            whitener=np.diag(narrow / spreads),
            planes=np.column_stack([heights, np.full((3, 2), steep / narrow * 0.7)]),
            marginal=heights,
            scales=widths,
            widths=widths,
            windows=widths,
            spread=1.0,
            bound=1.0,
            unit_weight=1.0,
            column_centre=np.zeros(2),
            column_spread=np.ones(2),
        )
        question = Question(number=number, queries=(query,), exact=policy.allow_unsmoothed_rounds)
        request = Request(study=None, question=question, roster=roster)
        total = sum(Contribution(site, request, str(number)).sums() for site in sites)
        layout = blocks(query, SumsKind.of(study.plan[0], False))
        start = 2 + sum(math.prod(layout[name].shape) for name in takewhile("score".__ne__, layout))
        scores += total[start : start + 9 : 3].tolist()
    return rows.y.iloc[0], _step_in(swept, np.array(scores), whole.y), whole.y.median()


def _step_in(swept, scores, known):
    """The posterior median, given the `known` outcomes of others. The rest is a smooth trend."""
    values, counts = np.unique(known, return_counts=True)
    trend = np.vander((swept - swept.mean()) / swept.std(), 2)
    rest = np.eye(len(swept)) - trend @ np.linalg.pinv(trend)
    steps = ndtr((values[:, None] - swept) / WIDTH) @ rest
    fits = [np.square(rest @ scores - size * steps).sum(axis=1) for size in (0.25, 0.5, 1)]
    chances = counts * ((fits / np.min(fits)) ** (-len(swept) / 2)).sum(axis=0)
    return np.quantile(values, 0.5, weights=chances, method="inverted_cdf")
