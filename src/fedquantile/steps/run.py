"""A whole study on one table, its sites simulated: the same steps as a real one, in a loop."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from joblib import cpu_count
from msgspec.structs import replace

from fedquantile.arrays import Ints
from fedquantile.conformal.restore import Personalized
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.rules import count_people
from fedquantile.disclosure.site import Site
from fedquantile.document import Block, Grid, Heading, Text
from fedquantile.errors import (
    DataWarning,
    FedQuantileError,
    InputError,
    PolicyError,
    StepError,
    quoted,
)
from fedquantile.files import all_or_nothing, aside, write_atomic
from fedquantile.notes import Note, gathered, recorded, remark, shareable, warn, warn_of
from fedquantile.quantile.federated import FederatedQuantileRegressor
from fedquantile.quantile.totals.exchanges import rehearsed
from fedquantile.steps import combining, personalizing, summarizing
from fedquantile.steps.holdout import held_out_rows, holdout_table
from fedquantile.steps.pooled_fit import pooled_table
from fedquantile.study.study import Study, study_file
from fedquantile.tables.readers.cells import Progress
from fedquantile.tables.rows import Rows
from fedquantile.tables.sites import each_site, refusal_notes, summarize_sites
from fedquantile.tables.writing import write_frame
from fedquantile.wording import percent, with_error

_SUMMARY_SHARE = 0.25  # of the progress bar
Writers: TypeAlias = Mapping[str, Callable[[Path], None]]  # by path within the folder
FIXED_NAMES = ("study.toml", "model.json", "coefficients.csv", "holdout.csv", "report.html")
SITE_FOLDERS = ("summaries", "predictors")
_MOST_SITES = 60
_COST_OF_WORKERS = 2.5  # to start them and send them the summaries, in units of their imports
_MOST_PROCESSES = 8  # each takes 200 MB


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
    n_jobs: int | None = 1  # None for as many as help

    @property
    def processes(self) -> int:
        """A worker imports for as long as ten small sites take, or 15,000 rows."""
        work = len(self.sites) / 10 + len(self.rows) / 15_000
        most = max(min(int(work), cpu_count(), _MOST_PROCESSES), 1)
        usual = most if work * (1 - 1 / most) > _COST_OF_WORKERS else 1
        return usual if self.n_jobs is None else self.n_jobs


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
            sites, summaries, refused = _summarize_all(plan, progress, site_notes)
            model = pooled = None
            if study.plan:
                progress("Combining", _SUMMARY_SHARE)
                model = combining.combine(
                    study, summaries, left_out=refused, exchange=rehearsed(sites), **plan.model
                )
                pooled = pooled_table(model, plan.unwithheld or plan.rows, plan.sites)
            _warn_of_shared_ids(plan)
            targets = _personalize_all(plan, summaries, progress, site_notes)
    except FedQuantileError:
        warn_of([*site_notes, *notes])  # they often hold the cause
        raise
    warn_of(notes)
    frames = [target.held_out for target in targets.values() if target.held_out is not None]
    if not frames and model is None:
        warn_of(site_notes)
        raise InputError("No site has enough rows to fit, calibrate and test a predictor.")
    held_out = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
    remarks = [note for note in notes if not note.warning]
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
        holdout=holdout_table(held_out) if frames else held_out,
        overall=holdout_table(held_out, by_site=False) if frames else held_out,
        warnings=[note.text for note in gathered(notes) if note.warning],
        site_notes=[note.text for note in gathered([*shareable(site_notes), *remarks])],
    )


def _summarize_all(
    plan: RunPlan, progress: Progress, site_notes: list[Note]
) -> tuple[dict[str, Site], list[Summary], dict[str, str]]:
    shares = iter(np.linspace(0, _SUMMARY_SHARE, len(plan.sites) + 1)[1:])
    results, refused, notes = summarize_sites(
        _summarize,
        plan.rows,
        plan.sites,
        plan.processes,
        plan.policy,
        plan.seed,
        done=lambda site: progress(f"Summarized {site}", next(shares)),
    )
    site_notes += notes
    warn_of(refusal_notes(refused))
    return (
        {name: site for name, (site, _) in results.items()},
        [summary for _, summary in results.values()],
        refused,
    )


def _personalize_all(
    plan: RunPlan, summaries: Sequence[Summary], progress: Progress, site_notes: list[Note]
) -> dict[str, _Personalized]:
    targets = {}
    more = summaries, plan.seed, plan.kept_rows, plan.policy.min_cell
    results = each_site(_personalize, plan.rows, plan.sites, plan.processes, *more)
    for done, (site, target, notes) in enumerate(results, start=1):
        share = _SUMMARY_SHARE + (1 - _SUMMARY_SHARE) * done / len(plan.sites)
        progress(f"Personalized {site}", share)
        if isinstance(target, PolicyError):
            notes.append(Note(str(target), site=site))
        site_notes += [replace(n, text=f"Personalizing {site!r}: {n.text}") for n in notes]
        if isinstance(target, _Personalized):
            targets[site] = target
    if lacking := [site for site in plan.sites if site not in targets]:
        remark(f"There is no predictor for {quoted(lacking, 40)}.")
    return targets


def _summarize(rows: Rows, name: str, policy: Policy, seed: int) -> tuple[Site, Summary]:
    site = Site(rows, site=name, policy=policy, rehearsal=seed)
    return site, summarizing.study_summary(site, seed=seed)


def _personalize(
    rows: Rows,
    site: str,
    summaries: Sequence[Summary],
    seed: int,
    kept_rows: int | None,
    fewest: int,
) -> _Personalized | None:
    """The site's predictor, or else a remark on why it has none."""
    if count_people(rows.usable, rows.groups) < fewest:
        text = f"With under {fewest} people (min_cell), a predictor would show too much of each."
        remark(text, topic=text)
        return None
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
        remark(f"There is no {'predictor' if predictor is None else 'held-out check'}. {error}")
    return None if predictor is None else _Personalized(predictor, held_out)


def _warn_of_shared_ids(plan: RunPlan) -> None:
    if (ids := plan.rows.ids) is None:
        return
    by_site = pd.concat([pd.Series(ids[rows]).drop_duplicates() for rows in plan.sites.values()])
    if shared := by_site[by_site.duplicated()].nunique():
        some = shared if shared >= plan.policy.min_cell else "A few"
        warn(
            DataWarning,
            f"{some} ids occur at more than one site, and count as different people there. If "
            "they are the same people, keep each at one site: the guarantees need separate sites.",
        )


def file_names(sites: Iterable[str]) -> dict[str, str]:
    """A file name for each site, safe and distinct on any file system."""
    sites = list(sites)
    digits = len(str(len(sites)))
    slugs = (re.sub(r"[^a-z0-9]+", "-", site.lower()).strip("-")[:40] or "site" for site in sites)
    return {
        s: f"{n:0{digits}}-{slug}.json"
        for n, (s, slug) in enumerate(zip(sites, slugs, strict=True), 1)
    }


def run_writers(result: RunResult, sites: Iterable[str]) -> Writers:
    """How to write each of a run's files but the report."""
    names = file_names(sites)
    writers: dict[str, Callable[[Path], None]] = {
        "study.toml": partial(
            write_atomic, data=study_file(result.study, result.left_out, result.advice)
        ),
    }
    if len(result.holdout):
        writers["holdout.csv"] = partial(write_frame, frame=result.holdout)
    if result.model is not None:
        writers["model.json"] = result.model.save
        writers["coefficients.csv"] = partial(write_frame, frame=result.model.coef_table())
    writers |= {f"summaries/{names[one.site]}": one.save for one in result.summaries}
    # A copy holds no rows.
    bare = {site: copy(one) for site, one in result.predictors.items()}
    return writers | {f"predictors/{names[site]}": one.save for site, one in bare.items()}


def write_folder(folder: Path, writers: Writers, last: Callable[[Path], None]) -> None:
    """Write all files aside, call `last` on that place, and only then move them into `folder`."""
    made = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with aside(folder) as place:
            place.mkdir()
            for name, write in writers.items():
                (place / name).parent.mkdir(exist_ok=True)
                write(place / name)
            last(place)
            names = [path.relative_to(place) for path in place.rglob("*") if path.is_file()]
            with all_or_nothing(folder / relative for relative in names):
                for relative in names:
                    _move(place / relative, folder / relative)
    finally:
        if made and not any(folder.iterdir()):
            folder.rmdir()
    present = [folder / name for name in FIXED_NAMES if (folder / name).exists()]
    present += [path for name in SITE_FOLDERS for path in sorted((folder / name).glob("*.json*"))]
    if stale := [path for path in present if path.relative_to(folder) not in names]:
        text = f"These files are not from this run, and are left as they were: {quoted(stale)}."
        warn(DataWarning, text)


def _move(written: Path, final: Path) -> None:
    try:
        final.parent.mkdir(exist_ok=True)
        os.replace(written, final)
    except OSError as error:
        raise InputError(
            f"Cannot write {final}: {error.strerror}. If another program has it open, close it. "
            "No result was changed."
        ) from None


def held_out_tables(run: RunResult) -> Iterator[Block]:
    what = (
        "Label sets"
        if run.study.classes
        else "Bounds on the time"
        if run.study.event
        else "Prediction intervals"
    )
    for level in run.study.confidence_levels:
        yield Heading(f"{what} at {percent(level)}, on held-out rows")
        yield from held_out_table(run, level, _MOST_SITES)
    yield Text(run.tried)


def held_out_table(run: RunResult, level: float, most: int | None = None) -> Iterator[Block]:
    """A line for each of the `most` first sites, and one for all."""
    sites, overall = (t[t["confidence_level"] == level] for t in (run.holdout, run.overall))
    table = pd.concat([sites[: most and 2 * most], overall.assign(site="All sites")])
    timed, sets, rows = bool(run.study.event), bool(run.study.classes), []
    for alone, row in zip(table[::2].itertuples(), table[1::2].itertuples(), strict=True):
        cells = [row.site, f"{row.rows:,}", f"{alone.coverage:.2f}, {row.coverage:.2f}"]
        if timed:
            cells.append(f"{alone.coverage_at_most:.2f}, {row.coverage_at_most:.2f}")
            cells += [f"{alone.median_lower:.4g}, {row.median_lower:.4g}", f"{row.with_upper:.0%}"]
        else:
            cells.append(
                f"{row.expected_lower:.2f}-{row.expected_upper:.2f}".replace("nan-nan", "")
            )
            cells.append(f"{alone.size:#.3g}, {row.size:#.3g}".replace("inf", "unbounded"))
        share = 100 / alone.score if alone.score else np.nan
        rows.append([*cells, with_error(row.gain * share, row.gain_error * share)])
    header = ["Coverage", "Expected", "Set size" if sets else "Width"]
    measure = "set size" if sets else "the interval score (width, plus a penalty for misses)"
    remark = "With borrowing, chance puts about 95% of coverages in the expected range."
    if timed:
        header = ["Surely held", "At most", "Median lower bound", "With an upper bound"]
        measure = "the lower bounds' check loss"
        remark = "A time that is censored before its lower bound may or may not be held."
    elif table["expected_lower"].isna().all():
        remark = ""
    yield Grid(["Site", "Rows", *header, "Gain (%)"], "n", rows)
    yield Text(
        f"Each pair of figures is alone, then borrowing. The gain is the fall in {measure}, ± one "
        f"standard error for this split of the rows. {remark}",
        small=True,
    )
