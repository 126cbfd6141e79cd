"""The report's sections on sites, assumptions, warnings, releases and versions."""

import hashlib
import platform
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from fedquantile._version import __version__
from fedquantile.conformal.fitted import predictor_state
from fedquantile.disclosure import sheet
from fedquantile.disclosure.collect import is_of_study
from fedquantile.disclosure.policy import Policy
from fedquantile.document import Block, Bullets, Fold, Gallery, Grid, Heading, Text
from fedquantile.errors import InputError, quoted
from fedquantile.files import FilePath
from fedquantile.quantile.combined import model_state, whole_state
from fedquantile.quantile.model import Release
from fedquantile.views.inputs import ReportInputs, site_of
from fedquantile.views.model_plots import column_states, draw_column_map, map_size
from fedquantile.views.style import picture
from fedquantile.wording import counted

_MOST_SITES = 60
_MOST_COLUMNS = 60
_LIBRARIES = ("numpy", "scipy", "pandas", "scikit-learn")
_COEFFICIENTS = (
    "Intervals and p-values are large-sample approximations. They assume that each quantile, mean "
    "or log odds is linear in the terms, and that sites are independent of one another.",
    "An empty cell is imputed, or its row is left out. Imputing is harmless only if no cell is "
    "empty on account of its own value, and leaving out only if none is on account of the outcome.",
    "Slopes are associations. They are causal effects only if the study's design makes them so.",
)
_PREDICTIONS = (
    "Promised: on average over a site's new rows, the interval or label set holds the true outcome "
    "at least as often as its level says. This needs no model to be right, only that new rows are "
    "like the site's calibration rows (exchangeable with them).",
    "A useless, wrong or stale source can make intervals wider and sets larger. It cannot lower "
    "coverage, since each site calibrates on its own rows.",
    "Not promised: the same coverage for one person or a subgroup, at another site, or after the "
    "population changes.",
)
_APPROXIMATE = (
    "Expected in large samples: the bounds hold the true time about as often as their level says, "
    "if censoring tells nothing of the time and follows Cox's model in the columns."
)


def sites(inputs: ReportInputs) -> Iterator[Block]:
    """Who took part, with which rows and columns."""
    model, run = inputs.model, inputs.run
    if not inputs.releases:
        return
    if model is not None and not model.models_ and len(model.sites_) == len(inputs.releases):
        states = model.column_map()
    else:
        states = column_states(inputs.summaries) if inputs.summaries else None
    if states is not None and states.size and (states == "held").all(axis=None):
        yield Text("Every site holds every column.")
    elif states is not None and states.size:
        shown = states.iloc[:_MOST_SITES, :_MOST_COLUMNS]
        draw = partial(draw_column_map, states=shown)
        yield Gallery([picture(draw, "Which site holds which column", *map_size(shown))])
        if shown.size < states.size:
            text = f"These are the first {len(shown)} sites and {shown.shape[1]} columns."
            yield Text(text, small=True)
    names = dict.fromkeys(name for release in inputs.releases for name in release.columns)
    rows = [
        [
            release.site,
            f"{'about ' * bool(release.noise)}{release.rows.used:,}"
            if release.rows.used
            else "few",
            release.rows.reasons(),
            ", ".join(name for name in names if name not in release.columns),
        ]
        for release in inputs.releases
    ]
    yield Grid(["Site", "Rows used", "Rows left out", "Columns that it lacks"], "nftt", rows)
    if absent := inputs.absent:
        yield Grid(["Site left out", "Why"], "nt", list(absent.items()))
    left_out = [(one.name, *pair) for one in inputs.states for pair in one.left_out.items()]
    if partly := [row for row in left_out if row[1] not in absent]:
        yield Grid(["Model", "Site left out of it", "Why"], "nnt", partly)
    if run is not None and run.left_out:
        grid = Grid(["Column", "Why"], "nt", list(run.left_out.items()))
        yield Fold(f"{counted(len(run.left_out), 'column')} of the table not in the study", [grid])
    if run is not None and run.site_notes:
        yield Fold(
            f"{counted(len(run.site_notes), 'note')} on single sites", [Bullets(run.site_notes)]
        )


def assumptions(inputs: ReportInputs) -> Iterator[Block]:
    if (model := inputs.model) is not None:
        state, common = model_state(inputs.models[0]), "All sites are taken to share their slopes."
        own = [note.text for note in whole_state(model).notes if note.warning is None]
        yield Heading("Coefficients")
        yield Bullets([*([common] if state.result.between_sites is None else []), *own])
        yield Bullets(_COEFFICIENTS)
    if inputs.predictors:
        yield Heading("Predictions")
        approximate = any(getattr(one, "censoring", "any") != "any" for one in inputs.predictors)
        yield Bullets((_APPROXIMATE, *_PREDICTIONS[1:]) if approximate else _PREDICTIONS)
        exact = Bullets([predictor.guarantee_ for predictor in inputs.predictors])
        yield Fold("Each site's guarantee, exactly", [exact])


def warnings_of(inputs: ReportInputs) -> list[str]:
    """Every warning that the inputs carry, each once, those on the coefficients first."""
    notes = whole_state(inputs.model).notes if inputs.model else ()
    found = [note.text for note in notes if note.warning is not None]
    if inputs.run is not None:
        return list(dict.fromkeys([*found, *inputs.run.warnings]))
    if warned := [site_of(one) for one in inputs.predictors if one.notes_]:
        found.append(
            f"Personalizing {quoted(warned, _MOST_SITES)} raised warnings, which may count few "
            "people. They were shown at the site, and are in the predictor's notes_."
        )
    for release in inputs.releases:
        if release.withheld:
            found.append(f"Site {release.site!r} withheld {quoted(release.withheld)}.")
        if weaker := sheet.loosened(release.policy):
            found.append(f"Site {release.site!r} used a looser policy: {', '.join(weaker)}.")
    return list(dict.fromkeys([*_mismatches(inputs), *found]))


def _mismatches(inputs: ReportInputs) -> Iterator[str]:
    studies = [(summary.study, summary.study_base) for summary in inputs.summaries]
    if inputs.study:
        studies.insert(0, (inputs.study.fingerprint, inputs.study.base_fingerprint))
    alike = all(is_of_study(summary, *studies[0]) for summary in inputs.summaries)
    outcomes = {predictor.outcome_ for predictor in inputs.predictors} | {inputs.outcome}
    if not alike or len(outcomes - {None}) > 1:
        yield "These files are from different studies, so their results do not belong together."
    checksums = defaultdict(set)
    for release in inputs.releases:
        checksums[release.site].add(release.checksum)
    for predictor in inputs.predictors:
        for source, checksum in predictor.source_hashes_.items():
            checksums[source].add(checksum)
    if several := [site for site in checksums if len(checksums[site]) > 1]:
        yield f"These files rest on more than one summary of {quoted(several)}. One may be stale."


def releases(inputs: ReportInputs) -> Iterator[Block]:
    if not inputs.releases:
        return
    yield Text(f"A summary holds counts, moments and fitted models. {sheet.NOT_PRIVATE}")
    rows = [
        [
            release.site,
            _policy_name(release.policy),
            ", ".join(release.parts),
            f"{sum(item.numbers for item in release.items):,}",
            f"{release.noise:.2g}" if release.items else "",
            ", ".join(release.withheld),
        ]
        for release in inputs.releases
    ]
    header = ["Site", "Policy", "Parts", "Numbers", "Noise", "Withheld"]
    yield Grid(header, "nnnffn", rows)
    if exact := [r.site for r in inputs.releases if r.is_exact]:
        yield Text(f"The summary of {quoted(exact)} {sheet.EXACT}")
    yield Fold("What can still be inferred from a summary", [Bullets(sheet.INFERABLE)])
    sheets: list[Block] = [
        Fold(f"The summary of {release.site}, field by field", _fields(inputs, release))
        for release in inputs.releases[:_MOST_SITES]
    ]
    yield Fold("Each site's summary", sheets)
    if further := max((model_state(model).rounds - 1 for model in inputs.models), default=0):
        sealed = " They were sealed, so that only their totals over all sites could be read."
        yield Text(
            f"Sites also sent answers in {counted(further, 'further exchange')}."
            + sealed * any(state.totals is not None for state in inputs.states)
        )


def _policy_name(policy: Policy) -> str:
    return {Policy(): "default", Policy.strict(): "strict"}.get(policy, "its own")


def _fields(inputs: ReportInputs, release: Release) -> list[Block]:
    if (summary := inputs.given.get(release.checksum)) is not None:
        return list(sheet.summary_sheet(summary))
    rows = [[item.field, item.meaning, f"{item.numbers:,}"] for item in release.items]
    return [Grid(["Field", "What it is", "Numbers"], "ttf", rows)]


def versions(inputs: ReportInputs, files: Sequence[FilePath]) -> Iterator[Block]:
    software = [f"fedquantile {__version__}", f"Python {platform.python_version()}"]
    software += [f"{name} {version(name)}" for name in _LIBRARIES]
    facts = [["Report written with", ", ".join(software)]]
    studies = [inputs.study.fingerprint] if inputs.study else []
    studies += [summary.study for summary in inputs.summaries if summary.study]
    facts += [["Study fingerprint", fingerprint] for fingerprint in dict.fromkeys(studies)]
    if inputs.model is not None:
        state = max(map(model_state, inputs.models), key=lambda one: one.rounds)
        method = f"{state.method}, {counted(state.rounds, 'round')}, {state.weights} weights"
        facts.append(["Coefficients", method])
    settings = (
        f"{state.method}, {state.score} score, seed {state.seed}"
        for state in (predictor_state(predictor) for predictor in inputs.predictors)
    )
    facts += [["Predictions", setting] for setting in dict.fromkeys(settings)]
    yield Grid([], "nt", facts)
    if files:
        rows = [[Path(file).name, _sha256(file)] for file in files]
        yield Fold("SHA-256 of each file", [Grid([], "nh", rows)])
    checksums = {(release.site, release.checksum) for release in inputs.releases}
    checksums |= {pair for one in inputs.predictors for pair in one.source_hashes_.items()}
    if checksums:
        yield Fold("Checksum of each summary's content", [Grid([], "nh", sorted(checksums))])


def _sha256(path: FilePath) -> str:
    try:
        if not Path(path).is_file():
            return "not a plain file, and so not hashed"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
