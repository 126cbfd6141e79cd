"""A whole study on one table, its sites simulated: the same steps as a real one, in a loop."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from joblib import delayed

from fedquantile.arrays import Ints
from fedquantile.errors import (
    DataWarning,
    DisclosureWarning,
    FedQuantileWarning,
    InputError,
    PolicyError,
    StepError,
    quoted,
)
from fedquantile.estimators.federated.regressor import FederatedQuantileRegressor
from fedquantile.estimators.notes import Note, recorded, warn_of
from fedquantile.estimators.parallel import in_order
from fedquantile.exchange.policy import Policy
from fedquantile.exchange.summary import Summary
from fedquantile.schema.study import Study
from fedquantile.workflow import steps
from fedquantile.workflow.holdout import held_out_rows, holdout_table
from fedquantile.workflow.pooled_fit import pooled_table
from fedquantile.workflow.site_rows import SiteRows
from fedquantile.workflow.tables.raw import Progress

_SUMMARY_SHARE = 0.25  # of the progress bar


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """What to run. `model` holds further settings of the quantile regression."""

    study: Study
    rows: SiteRows
    sites: Mapping[str, Ints]
    policy: Policy
    left_out: Mapping[str, str] = field(default_factory=dict)  # columns that are not in the study
    unwithheld: SiteRows | None = None  # for the pooled fit, if columns were withheld on purpose
    simulated: str = "The sites are simulated: their rows came from one table."
    model: Mapping[str, Any] = field(default_factory=dict)
    refit: bool = True  # otherwise the predictors are those tested, without the held-out rows
    seed: int = 0
    n_jobs: int = 1


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """Everything that `run` and `demo` show and write."""

    study: Study
    left_out: Mapping[str, str]
    simulated: str
    summaries: list[Summary]
    refused: dict[str, str]  # sites without a summary, and why
    model: FederatedQuantileRegressor | None  # none in a classification
    pooled: pd.DataFrame | None  # as `coef_table`, with site intercepts that are not shown
    predictors: dict[str, steps.Predictor]
    held_out: pd.DataFrame  # see `held_out_rows`
    holdout: pd.DataFrame  # see `holdout_table`
    overall: pd.DataFrame  # the same, over all sites
    warnings: list[str]


class _Target(NamedTuple):
    predictor: steps.Predictor
    held_out: pd.DataFrame | None


def run_study(plan: RunPlan, progress: Progress) -> RunResult:
    """Summarize every site, combine, then personalize each site and measure it on held-out rows."""
    study = plan.study
    with recorded() as notes:
        _warn_of_shared_ids(plan)
        summaries, refused = _summarize_all(plan, progress)
        model = pooled = None
        if study.task == "regression":
            progress("Combining", _SUMMARY_SHARE)
            model = steps.combine(study, summaries, left_out=refused, **plan.model)
            pooled = pooled_table(model, plan.unwithheld or plan.rows, plan.sites)
        targets = _personalize_all(plan, summaries, progress)
    frames = [target.held_out for target in targets.values() if target.held_out is not None]
    if not frames:
        raise InputError("No site has enough rows to fit, calibrate and test a predictor.")
    warn_of(notes)
    held_out = pd.concat(frames, ignore_index=True)
    return RunResult(
        study=study,
        left_out=plan.left_out,
        simulated=plan.simulated,
        summaries=summaries,
        refused=refused,
        model=model,
        pooled=pooled,
        predictors={site: target.predictor for site, target in targets.items()},
        held_out=held_out,
        holdout=holdout_table(held_out),
        overall=holdout_table(held_out, by_site=False),
        warnings=list(dict.fromkeys(note.text for note in notes)),
    )


class _Site(NamedTuple):
    """What a worker needs: one site's rows, and no other's."""

    name: str
    rows: SiteRows
    study: Study
    policy: Policy
    seed: int
    refit: bool


def _summarize_all(plan: RunPlan, progress: Progress) -> tuple[list[Summary], dict[str, str]]:
    summaries, refused = [], {}
    for done, (site, outcome, notes) in enumerate(_each_site(plan, _summarize), start=1):
        progress(f"Summarized {site}", _SUMMARY_SHARE * done / len(plan.sites))
        warn_of(notes)
        if isinstance(outcome, Summary):
            summaries.append(outcome)
        else:
            refused[site] = outcome
    if not summaries:
        raise PolicyError(f"No site can take part. {next(iter(refused.values()))}")
    return summaries, refused


def _personalize_all(
    plan: RunPlan, summaries: Sequence[Summary], progress: Progress
) -> dict[str, _Target]:
    targets, raised_at = {}, defaultdict(list)
    for done, (site, target, notes) in enumerate(_each_site(plan, _personalize, summaries), 1):
        share = _SUMMARY_SHARE + (1 - _SUMMARY_SHARE) * done / len(plan.sites)
        progress(f"Personalized {site}", share)
        for note in notes:
            raised_at[note.text, note.warning].append(site)
        if target is not None:
            targets[site] = target
    # Many targets say the same of one source. Units are a matter for the source alone.
    warn_of(
        Note(text if kind == "UnitsWarning" else f"Personalizing {quoted(at, 3)}: {text}", kind)
        for (text, kind), at in raised_at.items()
    )
    return targets


def _each_site(
    plan: RunPlan, step: Callable[..., Any], *more: Any
) -> Iterator[tuple[str, Any, list[Note]]]:
    """Each site's name, result and warnings, in order."""
    sites = (
        _Site(name, plan.rows.take(rows), plan.study, plan.policy, plan.seed, plan.refit)
        for name, rows in plan.sites.items()
    )
    tasks = (delayed(_with_notes)(step, site, *more) for site in sites)
    results = in_order(tasks, len(plan.sites), plan.n_jobs)
    for name, (result, notes) in zip(plan.sites, results, strict=True):
        yield name, result, notes


def _with_notes(step: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    with recorded() as notes:
        result = step(*arguments)
    return result, notes


def _summarize(site: _Site) -> Summary | str:
    try:
        data = steps.site_data(site.study, site.rows, site=site.name, policy=site.policy)
        return steps.summarize_data(data, predictions=site.rows.predictions, seed=site.seed)
    except PolicyError as error:
        warnings.warn(f"{error} It writes no summary.", DisclosureWarning, stacklevel=1)
        return str(error)


def _personalize(site: _Site, summaries: Sequence[Summary]) -> _Target | None:
    predictor = held_out = None
    arguments: dict[str, Any] = {"site": site.name, "seed": site.seed}
    try:
        if site.refit:
            predictor = steps.personalize(site.study, site.rows, summaries, **arguments)
        with warnings.catch_warnings():
            if site.refit:  # the real predictor has raised those that matter
                warnings.simplefilter("ignore", FedQuantileWarning)
            held_out, tested = held_out_rows(site.study, site.rows, summaries, **arguments)
        predictor = predictor or tested
        predictor.borrowing_report()
    except (InputError, StepError) as error:
        lacks = "predictor" if predictor is None else "held-out check"
        warnings.warn(f"There is no {lacks}. {error}", DataWarning, stacklevel=1)
    return None if predictor is None else _Target(predictor, held_out)


def _warn_of_shared_ids(plan: RunPlan) -> None:
    if (ids := plan.rows.groups) is None:
        return
    by_site = pd.concat([ids.iloc[rows].dropna().drop_duplicates() for rows in plan.sites.values()])
    if shared := by_site[by_site.duplicated()].nunique():
        warnings.warn(
            f"{shared} ids occur at more than one site, and count as different people there. If "
            "they are the same people, keep each at one site: the guarantees need separate sites.",
            DataWarning,
            stacklevel=1,
        )
