"""A whole study on one table, its sites simulated: the same steps as a real one, in a loop."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from fedquantile.arrays import Ints
from fedquantile.conformal.restore import Personalized
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.site import Door
from fedquantile.errors import (
    DataWarning,
    DisclosureWarning,
    FedQuantileError,
    InputError,
    PolicyError,
    StepError,
    quoted,
)
from fedquantile.notes import Note, gathered, recorded, remark, warn, warn_of
from fedquantile.quantile.federated import FederatedQuantileRegressor
from fedquantile.steps import combining, personalizing, summarizing
from fedquantile.steps.holdout import held_out_rows, holdout_table
from fedquantile.steps.pooled_fit import pooled_table
from fedquantile.study.study import Study
from fedquantile.tables.readers.cells import Progress
from fedquantile.tables.rows import Rows
from fedquantile.tables.sites import each_site

_SUMMARY_SHARE = 0.25  # of the progress bar


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """What to run. `model` holds further settings of the quantile regression."""

    study: Study
    rows: Rows
    sites: Mapping[str, Ints]
    policy: Policy
    left_out: Mapping[str, str] = field(default_factory=dict)  # columns that are not in the study
    advice: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for the study file
    unwithheld: Rows | None = None  # for the pooled fit, if columns were withheld on purpose
    simulated: str = "The sites are simulated: their rows came from one table."
    model: Mapping[str, Any] = field(default_factory=dict)
    kept_rows: int | None = None  # to try a small site: its predictor has only so many of its rows
    seed: int = 0
    n_jobs: int = 1


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """Everything that `run` and `demo` show and write."""

    study: Study
    left_out: Mapping[str, str]
    advice: Mapping[str, Sequence[str]]
    simulated: str
    tried: str  # how the held-out rows were chosen
    summaries: list[Summary]
    refused: dict[str, str]  # sites without a summary, and why
    model: FederatedQuantileRegressor | None  # none in a classification
    pooled: pd.DataFrame | None  # as `coef_table`, with site intercepts that are not shown
    predictors: dict[str, Personalized]
    held_out: pd.DataFrame  # see `held_out_rows`
    holdout: pd.DataFrame  # see `holdout_table`
    overall: pd.DataFrame  # the same, over all sites
    warnings: list[str]
    site_notes: list[str]  # what the policy and the predictors did at single sites


class _Personalized(NamedTuple):
    predictor: Personalized
    held_out: pd.DataFrame | None


def run_study(plan: RunPlan, progress: Progress) -> RunResult:
    """Summarize every site, combine, then personalize each site and measure it on held-out rows."""
    study = plan.study
    site_notes: list[Note] = []
    try:
        with recorded() as notes:
            summaries, refused = _summarize_all(plan, progress, site_notes)
            model = pooled = None
            if study.task == "regression":
                progress("Combining", _SUMMARY_SHARE)
                model = combining.combine(study, summaries, left_out=refused, **plan.model)
                pooled = pooled_table(model, plan.unwithheld or plan.rows, plan.sites)
            _warn_of_shared_ids(plan)
            targets = _personalize_all(plan, summaries, progress, site_notes)
    except FedQuantileError:
        warn_of([*site_notes, *notes])  # they often hold the cause
        raise
    warn_of(notes)
    frames = [target.held_out for target in targets.values() if target.held_out is not None]
    if not frames:
        warn_of(site_notes)
        raise InputError("No site has enough rows to fit, calibrate and test a predictor.")
    held_out = pd.concat(frames, ignore_index=True)
    return RunResult(
        study=study,
        left_out=plan.left_out,
        advice=plan.advice,
        simulated=plan.simulated,
        tried=(
            "Each site's predictor learnt from two thirds of its rows, and was tried on the rest."
            if plan.kept_rows is None
            else f"Each site's predictor learnt from only {plan.kept_rows} of its rows, and was "
            "tried on the rest. A larger site gains less from borrowing."
        ),
        summaries=summaries,
        refused=refused,
        model=model,
        pooled=pooled,
        predictors={site: target.predictor for site, target in targets.items()},
        held_out=held_out,
        holdout=holdout_table(held_out),
        overall=holdout_table(held_out, by_site=False),
        warnings=[note.text for note in gathered(notes) if note.warning],
        site_notes=[
            note.text for note in gathered([*site_notes, *(n for n in notes if not n.warning)])
        ],
    )


def _summarize_all(
    plan: RunPlan, progress: Progress, site_notes: list[Note]
) -> tuple[list[Summary], dict[str, str]]:
    summaries, refused = [], {}
    results = each_site(_summarize, plan.rows, plan.sites, plan.n_jobs, plan.policy, plan.seed)
    for done, (site, outcome, notes) in enumerate(results, start=1):
        progress(f"Summarized {site}", _SUMMARY_SHARE * done / len(plan.sites))
        site_notes += notes
        if isinstance(outcome, Summary):
            summaries.append(outcome)
        else:
            refused[site] = str(outcome)
    if not summaries:
        raise PolicyError(f"No site can take part. {next(iter(refused.values()))}")
    if refused:
        which = f"There is no summary of {quoted(refused, 40)}."
        warn(DisclosureWarning, f"{which} {next(iter(refused.values()))}")
    return summaries, refused


def _personalize_all(
    plan: RunPlan, summaries: Sequence[Summary], progress: Progress, site_notes: list[Note]
) -> dict[str, _Personalized]:
    targets, raised_at, failures = {}, defaultdict(list), {}
    more = summaries, plan.seed, plan.kept_rows
    results = each_site(_personalize, plan.rows, plan.sites, plan.n_jobs, *more)
    for done, (site, target, notes) in enumerate(results, start=1):
        share = _SUMMARY_SHARE + (1 - _SUMMARY_SHARE) * done / len(plan.sites)
        progress(f"Personalized {site}", share)
        for note in notes:
            raised_at[note.text, note.warning].append(site)
        if isinstance(target, _Personalized):
            targets[site] = target
        else:
            failures[site] = target
    # Many targets say the same of one source.
    site_notes += [
        Note(f"Personalizing {quoted(at, 3)}: {text}", kind)
        for (text, kind), at in raised_at.items()
    ]
    if failures:
        which = f"There is no predictor for {quoted(failures, 40)}."
        warn(DataWarning, f"{which} {next(iter(failures.values()))}")
    return targets


def _summarize(rows: Rows, site: str, policy: Policy, seed: int) -> Summary:
    return summarizing.study_summary(Door(rows, site=site, policy=policy), seed=seed)


def _personalize(
    rows: Rows, site: str, summaries: Sequence[Summary], seed: int, kept_rows: int | None
) -> _Personalized | str:
    """The site's predictor, or why it has none."""
    predictor = held_out = None
    refit = kept_rows is None
    try:
        if refit:
            predictor = personalizing.personalize(rows, summaries, site=site, seed=seed)
        # After a refit, the real predictor has raised the warnings that matter.
        with recorded() if refit else nullcontext():
            held_out, tested = held_out_rows(
                rows, summaries, site=site, seed=seed, kept_rows=kept_rows
            )
        predictor = predictor or tested
        predictor.borrowing_report()
    except (InputError, StepError) as error:
        if predictor is None:
            return str(error)
        remark(f"There is no held-out check. {error}")
    return _Personalized(predictor, held_out)


def _warn_of_shared_ids(plan: RunPlan) -> None:
    if (ids := plan.rows.ids) is None:
        return
    by_site = pd.concat([pd.Series(ids[rows]).drop_duplicates() for rows in plan.sites.values()])
    if shared := by_site[by_site.duplicated()].nunique():
        warn(
            DataWarning,
            f"{shared} ids occur at more than one site, and count as different people there. If "
            "they are the same people, keep each at one site: the guarantees need separate sites.",
        )
