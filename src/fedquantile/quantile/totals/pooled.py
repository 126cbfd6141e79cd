"""The fit of a set of sites, in the form of one site's, so that the ensemble can join the sets."""

from typing import NamedTuple

import numpy as np
from msgspec import UNSET

from fedquantile.arrays import Bools, Floats
from fedquantile.disclosure.messages.fits import (
    FitPart,
    ModelPart,
    Moments,
    with_references,
)
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import RowCounts
from fedquantile.linear import packed
from fedquantile.quantile.model import ShareBelow
from fedquantile.quantile.totals.basis import CLEAR
from fedquantile.quantile.totals.step import NewtonStep
from fedquantile.quantile.totals.sums import BAND_CUTS, COLUMN_REACH
from fedquantile.study.plan import Model
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms


class Pooled(NamedTuple):
    """The fit so far, as if the set of sites were one site."""

    summary: Summary
    marginal: Floats  # from its intercept to that of all its people together
    marginal_variance: Floats  # and from the one's variance to the other's
    df: Floats  # of each coefficient at each quantile
    noise: Floats  # the share of each one's variance that is secret noise
    no_error: tuple[str, ...]
    no_value: tuple[str, ...]
    errors: str  # how they were found, in words
    below: ShareBelow | None
    left: float  # the last step, in standard errors, if it was too long to be the last


def as_one_site(
    step: NewtonStep,
    wanted: Bools,
    model: Model,
    site: str,
    present: FormulaTerms,
    columns: tuple[Floats, Floats],
) -> Summary:
    """`present` has the levels that someone has, and `columns` each one's mean and spread."""
    sums, noise, basis = step.sums, step.noise, step.basis
    taus, planes, sparsity = (
        step.query.quantiles[wanted],
        step.planes[wanted],
        1 / step.density[wanted],
    )
    design = Design(FormulaTerms(model.formula, step.query.columns).term_columns, reference=True)
    counts = (
        np.rint(np.where(sums["counts"] > CLEAR * noise["counts"], sums["counts"], 0))
        .astype(int)
        .tolist()
    )
    rows = RowCounts(
        counts[0],
        incomplete=counts[5],
        rare=counts[7],
        people=counts[1] if counts[0] - counts[1] > 2 * CLEAR * noise["counts"][0] else UNSET,
        imputed=counts[4] or UNSET,
    )
    places = np.array(
        [design.terms.index(t) for t in Design(present.term_columns, reference=True).terms],
        np.int64,
    )
    mean, covariance, own = with_references(
        present.term_columns, basis.mean[places], basis.covariance_of(places)
    )
    worth = 1 / (step.sampling.uneven / rows.used + np.square(noise["moments"] / basis.weight))
    fit = FitPart(
        asked=tuple(model.quantiles),
        quantiles=taus,
        terms=own[np.searchsorted(places, basis.free)],
        at_mean=planes[:, 0],
        slopes=planes[:, 1:],
        errors=packed(step.covariances[wanted]),
        sparsity=sparsity,
        sparsity_rows=np.maximum(4 * step.near[wanted], 1),
        spread=float(sparsity.mean()),
        errors_rows=max(float(np.median(step.df[wanted])), 1.0),
        smoothed=bool(noise["mean"]),
        reach=float(taus.max()) if step.kind.censored else 1.0,
    )
    part = ModelPart(
        formula=model.text,
        rows=rows,
        columns=tuple(present.columns),
        terms=present.term_columns,
        mean=mean,
        covariance=packed(covariance),
        covariance_rows=max(worth, 1),
        fit=fit,
    )
    kept = Design(present.columns).positions_in(Design(step.query.columns))
    moments = Moments(
        mean=columns[0][kept],
        variance=np.square(columns[1][kept]),
        effective_rows=rows.used,
    )
    return Summary(
        site=site,
        study=None,
        task="regression",
        rows=rows,
        columns=part.columns,
        policy=Policy(),
        moments=moments,
        models={model.name: part},
    )


def errors_in_words(step: NewtonStep) -> str:
    (rows, people), by_site = step.sums["counts"][:2], bool(step.query.by_site)
    parts = {
        "sandwich from sealed totals" + ", with their noise" * bool(step.noise["mean"]): True,
        "Portnoy's censored fit": step.kind.censored,
        "sampling weights": step.sampling.weighted,
        "the survey's strata and clusters": step.sampling.surveyed,
        "clustered by site, with a correction for few sites": by_site,
        "clusters within sites": not by_site
        and rows - people > 2 * CLEAR * step.noise["counts"][0] + 0.5,
    }
    return "; ".join(text for text, applies in parts.items() if applies)


def share_below(step: NewtonStep, wanted: Bools) -> ShareBelow | None:
    query, axis = step.query, step.kind.axis
    if (below := step.sums.get("below")) is None or axis is None:
        return None
    at, people = Design(query.columns).terms.index(axis), np.maximum(below[-1], 1)
    cuts = query.column_centre[at] + query.column_spread[at] / COLUMN_REACH * BAND_CUTS
    return ShareBelow(axis, cuts, np.rint(people), (below[:-1][wanted] / people).clip(0, 1))
