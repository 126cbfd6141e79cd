"""The receiver's checks on a set of summaries."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from msgspec import UNSET

from fedquantile.disclosure import codec
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import InputError, SummaryError, quoted
from fedquantile.files import FilePath
from fedquantile.study.names import column_key
from fedquantile.study.study import Study, Task
from fedquantile.tables.checks.units import Extent, is_indicator, refuse_other_units
from fedquantile.tables.design import Design

SummaryLike: TypeAlias = Summary | FilePath

MAX_SITES = 10_000
_SAME_FIGURE = 0.07  # the chance, at two like sites, since it is rounded to 1/4 standard error
_MODELS = ("conformal", "predictor")


def collect(
    summaries: Iterable[SummaryLike],
    *,
    study: Study | None = None,
    part: str | None = None,
    task: Task | None = None,
    check_units: bool = True,
) -> list[Summary]:
    """Load summaries and refuse any that do not belong together. `part` is one that all need."""
    if isinstance(summaries, Summary | str | os.PathLike) or not isinstance(summaries, Iterable):
        raise InputError("Give a list of summaries or of their paths, even if there is only one.")
    given = list(summaries.values() if isinstance(summaries, dict) else summaries)
    if len(given) > MAX_SITES:
        raise SummaryError(f"{len(given):,} summaries are over the limit of {MAX_SITES:,} sites.")
    found: dict[str, tuple[str, Summary]] = {}
    by_moments: dict[bytes, list[tuple[str, Summary]]] = defaultdict(list)
    prints = (study.fingerprint, study.base_fingerprint) if study else None
    for position, item in enumerate(given):
        source, summary = _open(item, position)
        if summary.site in found:
            raise SummaryError(
                f"{source} and {found[summary.site][0]} are both from site {summary.site!r}, "
                "whose rows would count twice. Keep one."
            )
        alike = by_moments[_moments_key(summary)]
        for twin, other in alike:
            if not _outcomes_differ(summary, other, len(given)):
                raise SummaryError(f"{source} and {twin} summarize the same rows twice. Keep one.")
        alike.append((source, summary))
        if study and prints:
            _check_study(source, summary, study, prints)
        elif found:
            _check_same_study(source, summary, *next(iter(found.values())))
        if task is not None and summary.task != task:
            raise SummaryError(f"{source} is for {summary.task}, not {task}. Leave it out.")
        if part and summary.rows.used and not _has_part(summary, part):
            raise SummaryError(
                f"{source} has no {'quantile' if part == 'models' else part} part. Leave it out, "
                f"or have site {summary.site!r} write it again with {_WRITERS[part]} or the "
                "summarize command."
            )
        found[summary.site] = source, summary
    result = [summary for _, summary in found.values()]
    # A site that is too small for figures takes part in the models' totals, and in nothing else.
    result = [one for one in result if not part or part == "models" or getattr(one, part)]
    if check_units and study is None:
        _refuse_other_spellings(result)
    if check_units and not (study and study.units_agree):
        extents = {one.site: summary_extents(one, study) for one in result if one.rows.used}
        refuse_other_units(extents, {summary.site: summary.rows.units for summary in result})
    return result


def _has_part(summary: Summary, part: str) -> bool:
    if part == "models":
        return bool(summary.models or summary.models_left_out)
    return getattr(summary, part) is not None or (
        summary.task == "classification" and not summary.classes
    )


def is_of_study(summary: Summary, fingerprint: str | None, base: str | None) -> bool:
    """Whether it was written for that study, or for one that differs only in further levels."""
    return summary.study == fingerprint or (base is not None and summary.study_base == base)


def outcome_name(study: Study | None) -> str:
    """The outcome's key among `summary_extents`."""
    return column_key(study.outcome) if study else "the outcome"


def summary_extents(summary: Summary, study: Study | None) -> dict[str, Extent]:
    """The mean and spread of the outcome and of each quantity that varies at the site."""
    moments, extents = summary.moments, {}
    if moments.outcome_mean is not None and moments.outcome_spread:
        extents[outcome_name(study)] = Extent(moments.outcome_mean, moments.outcome_spread)
    means, spreads = moments.mean.tolist(), np.sqrt(moments.variance).tolist()
    for column, place in Design(summary.columns).by_column:
        extent = Extent(means[place.start], spreads[place.start])
        if not column.levels and extent.spread > 0 and not is_indicator(extent):
            extents[column_key(column.name)] = extent
    return extents


def _refuse_other_spellings(summaries: Sequence[Summary]) -> None:
    spellings: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(dict)
    for summary in summaries:
        for column in summary.columns:
            for level in column.levels:
                alike = spellings[column_key(column.name), column_key(level)]
                alike.setdefault(level, set()).add(summary.site)
    for (name, _), sites in spellings.items():
        if len(sites) > 1 and not set.intersection(*sites.values()):
            where = "; ".join(
                f"{level!r} at {quoted(sorted(at), 3)}" for level, at in sites.items()
            )
            raise InputError(
                f"The sites spell a level of {name!r} differently: {where}. Agree on one spelling, "
                "or list the levels in a study."
            )


_WRITERS = {
    "models": "FederatedQuantileRegressor.summarize",
    "conformal": "a conformal estimator's summarize",
    "predictor": "a conformal estimator's summarize, given no model of the user's,",
}


def _open(item: SummaryLike, position: int) -> tuple[str, Summary]:
    if isinstance(item, Summary):
        return f"summary {position + 1} (site {item.site!r})", item
    if not isinstance(item, str | os.PathLike):
        raise InputError(f"Expected a Summary or a path, but got a {type(item).__name__}.")
    return str(item), codec.load(item, Summary)


def _moments_key(summary: Summary) -> bytes:
    """Equal for the same rows under two site names."""
    moments = summary.moments
    if moments.outcome_mean is None and not summary.columns:
        return summary.site.encode()
    head = repr((summary.rows.used, moments.outcome_mean, moments.outcome_spread)).encode()
    return head + moments.mean.tobytes() + moments.variance.tobytes()


def _outcomes_differ(one: Summary, other: Summary, sites: int) -> bool:
    """Whether equal moments may be of other rows, as in balanced trials or by rounding."""
    if shared := [name for name in one.models if name in other.models]:
        first, second = one.models[shared[0]].fit, other.models[shared[0]].fit
        _, here, there = np.intersect1d(first.quantiles, second.quantiles, return_indices=True)
        return not np.array_equal(first.slopes[here], second.slopes[there])
    figures = 2 + len(Design(one.columns, reference=True).terms)
    by_chance = bool(one.noise) and math.comb(sites, 2) * _SAME_FIGURE**figures > 1e-3
    if one.task != "classification" and not by_chance:
        return False
    parts, others = ([getattr(s, f) for f in ("classes", *_MODELS)] for s in (one, other))
    return parts != others or (by_chance and not any(parts))


def _check_same_study(source: str, summary: Summary, first_source: str, first: Summary) -> None:
    if not summary.study and (summary.rows.events is UNSET) != (first.rows.events is UNSET):
        raise SummaryError(
            f"Of {source} and {first_source}, only one was written with an event. Have every site "
            "give event=, even where no time is censored."
        )
    if not is_of_study(summary, first.study, first.study_base):
        raise SummaryError(
            f"{source} and {first_source} are from different studies. "
            "Have every site summarize with the same study file."
        )


def _check_study(source: str, summary: Summary, study: Study, prints: tuple[str, str]) -> None:
    if not is_of_study(summary, *prints):
        origin = "for another study, or another version of it" if summary.study else "with no study"
        raise SummaryError(
            f"{source} was written {origin}. Have site {summary.site!r} summarize again with "
            "this study file."
        )
    listed = {column_key(column.name): column for column in study.columns}
    for column in summary.columns:
        agreed = listed.get(column_key(column.name))
        if not agreed or agreed.type != column.type or set(column.levels) - set(agreed.levels):
            raise SummaryError(f"{source}: column {column.name!r} is not as the study has it.")
    if summary.task != study.task or set(summary.classes) - set(study.classes):
        raise SummaryError(f"{source}: the task or classes are not as the study has them.")
