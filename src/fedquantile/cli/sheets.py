"""What `inspect` prints."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedquantile.cli.terminal import say, show
from fedquantile.disclosure import codec, sheet
from fedquantile.disclosure.messages.scores import ScoreSummary
from fedquantile.disclosure.messages.summary import Summary, held_columns
from fedquantile.disclosure.messages.totals import Answer, Question, Request
from fedquantile.document import Bullets, Grid
from fedquantile.errors import DisclosureWarning, quoted
from fedquantile.files import read_bytes
from fedquantile.notes import warn
from fedquantile.steps.loading import read_file
from fedquantile.study.study import Study

if TYPE_CHECKING:
    from fedquantile.legacy.rounds import OldAnswer, OldRequest


def show_file(path: Path) -> None:
    # Only now, since it imports the coordinator's code, for which `summarize` should not wait.
    from fedquantile.legacy.rounds import OldAnswer, OldRequest

    content, source = read_bytes(path, codec.MAX_BYTES), str(path)
    kinds: dict[Any, Callable[[Any, str], None]] = {
        ScoreSummary: _show_scores,
        Request: _show_request,
        Answer: _show_answer,
        OldRequest: _show_old_request,
        OldAnswer: _show_old_answer,
    }
    kind = codec.kind_of(content, source=source)
    if cls := next((cls for cls in kinds if kind == cls.KIND), None):
        kinds[cls](codec.decode(content, cls, source=source), source)
    elif isinstance(found := read_file(content, source), Summary):
        show_sheet(found, content, source)
        return
    else:
        (_show_predictor if found.KIND.endswith("-predictor") else _show_models)(found, source)
    show_identity(content)
    say(sheet.NOT_PRIVATE)


def show_sheet(summary: Summary, content: bytes, title: str) -> None:
    """The steward's page on a summary, whose file is or would be `content`."""
    say(lead=f"{title}: a summary from site {summary.site!r}")
    show_identity(content)
    say(f"Study fingerprint: {summary.study or 'none'}")
    show_holdings(summary)
    show(sheet.summary_sheet(summary))
    if summary.rows.used and not summary.noise:
        warn(DisclosureWarning, f"This summary {sheet.EXACT}")


def show_holdings(summary: Summary, study: Study | None = None) -> None:
    """The rows and columns behind a summary."""
    rows, held, about = summary.rows, held_columns(summary), "about " * bool(summary.noise)
    left_out = f"; {rows.left_out:,} left out ({rows.reasons()})" if rows.left_out else ""
    people = "" if rows.units == rows.used else f", of {rows.units:,} people"
    if rows.used:
        say(f"Rows: {about}{rows.used:,} used{people}{left_out}")
    if rows.events:
        say(f"Events: {about}{rows.events:,}; the other times are censored")
    for part in (model.fit for model in summary.models.values()):
        if beyond := ", ".join(f"{q:g}" for q in part.asked if q > part.reach):
            say(f"Not fitted, since the follow-up reaches only quantile {part.reach:g}: {beyond}")
    if rows.imputed:
        say(f"Imputed: {about}{rows.imputed_cells:,} empty cells in {rows.imputed:,} rows")
    named = {*held, *summary.withheld, *summary.sparse}
    lists = {
        "Columns": held,
        "Classes": summary.classes,
        "No figure of its own (only the name leaves)": summary.withheld,
        "Too many empty cells (only the name leaves)": summary.sparse,
        "Not held": [c.name for c in study.columns if c.name not in named] if study else [],
    }
    for label, names in lists.items():
        if names:
            say(f"{label}: {quoted(names, 30)}")
    for name, model in summary.models.items():
        without = f", without {quoted(model.withheld)}" * bool(model.withheld)
        without += f", adjusted for rare values of {quoted(model.adjusted)}" * bool(model.adjusted)
        say(
            f"Model {name!r}: {model.formula or 'all columns'}; {about}{model.rows.used:,} "
            f"rows{without}"
        )
    for name, reason in summary.models_left_out.items() if rows.used else ():
        say(f"Model {name!r}: {reason}")


def _alarm(text: str, remedy: str) -> None:
    """On the sheet, which may be printed and filed, and as a warning too."""
    say(lead=f"{text} {remedy}")
    warn(DisclosureWarning, text)


def show_identity(content: bytes) -> None:
    header = codec.header_of(content)
    say(f"{len(content):,} bytes, format {header.format_version}, fedquantile {header.software}")
    say(f"SHA-256: {hashlib.sha256(content).hexdigest()}")


def _show_predictor(state: Any, source: str) -> None:
    from fedquantile.conformal.state import rows_path
    from fedquantile.conformal.text import overview, weights_blocks, weights_table

    show(overview(state, has_rows=True), weights_blocks(weights_table(state)))
    say(f"Study fingerprint: {state.study or 'none'}")
    if not state.holds_rows:
        say(f"{source} holds no rows.")
    say(
        "It holds fitted models, the warnings of the fit, rounded quantiles of the standardised "
        "errors, and limits that may each be one calibration row's transformed score. No "
        "disclosure policy has screened it: it is for use at the site."
    )
    if state.private_rows:
        say(lead=f"A second file, {rows_path(source)}, HOLDS ROWS and must stay at the site.")


def _show_models(state: Any, source: str) -> None:
    models = state.models
    what = f"{len(models)} combined models" if len(models) > 1 else "a combined model"
    say(lead=f"{source}: {what} ({models[0].method})")
    say(f"Study fingerprint: {state.study.fingerprint if state.study else 'none'}")
    for model in models:
        say(f"Terms{f' of {model.name!r}' if model.name else ''}: {quoted(model.result.terms, 30)}")
    pooled = any(model.totals is not None for model in models)
    say(
        "It holds no rows. It holds the coefficients with their covariance, and each site's "
        "slopes, column means and spreads, and share of the lack of fit. It reveals no more than "
        f"what these sites released{', in summaries and sealed totals' * pooled}:"
    )
    rows = [
        [r.site, r.checksum[:16], f"{r.rows.used:,}" if r.rows.used else "few", len(r.columns)]
        for r in state.releases
    ]
    show(Grid(["site", "summary's checksum", "rows", "columns"], "nn", rows))
    if exact := [r.site for r in state.releases if r.is_exact]:
        _alarm(
            f"It keeps figures of {quoted(exact)} that have no noise.",
            "Guard this file as you do those summaries, or combine again from new ones.",
        )
    if any(model.method == "exact" for model in models):
        _alarm("Its pooled fit has no noise.", "That of the default method has.")
    if state.description:
        say("It also holds the exact Table 1 of all the sites together, without its small counts.")
    for site, reason in state.left_out.items():
        say(f"Left out: {site!r}. {reason}")


def _show_scores(summary: ScoreSummary, source: str) -> None:
    say(lead=f"{source}: site {summary.site!r}'s release to the baseline {summary.method}")
    say(f"Study fingerprint: {summary.study or 'none'}")
    say(f"Rows: {summary.rows:,}")
    if summary.sketch is not None:
        count = len(summary.sketch.scores)
        say(lead=f"It HOLDS SINGLE ROWS' FIGURES: {count:,} of the {summary.score} scores.")
    if summary.density is not None:
        names = quoted((column.name for column in summary.density.columns), 30)
        say(f"It holds the means and covariance of {names} and the outcome, or by class.")


def _show_request(request: Request, source: str) -> None:
    from fedquantile.disclosure import seal

    say(lead=f"{source}: request {request.question.number} of a coordinator")
    say(f"Study fingerprint: {request.study or 'none'}")
    if request.roster:
        code = seal.roster_code(seal.signing_keys(request.roster))
        say(f"Roster {code}: {quoted((one.site for one in request.roster), 2000)}")
    _show_question(request.question)
    say(
        "It holds the sites' public keys, and figures from what they have released. It runs "
        "nothing, and cannot loosen a policy."
    )


def _show_answer(answer: Answer, source: str) -> None:
    say(
        lead=f"{source}: the sealed answer of site {answer.member.site!r} to request "
        f"{answer.question.number}"
    )
    say(f"Study fingerprint: {answer.study or 'none'}")
    say(f"Roster: {answer.roster}")
    _show_question(answer.question)
    say(
        "Alone, its numbers look like uniform noise. They can be read only in the total of all "
        "the roster's answers, or by a coordinator who has all the other sites' keys."
    )
    if answer.question.exact:
        _alarm(
            "That total has no noise.", "The site's policy allows that (allow_unsmoothed_rounds)."
        )
    elif answer.question.queries or answer.question.locate:
        say("The totals for the models carry secret noise, which covers any one person's part.")
    if answer.gives_table:
        say("The total for Table 1 is EXACT. A site gives its part of it once for the same people.")


def _show_question(question: Question) -> None:
    asked = [
        f"the score and curvature of model {query.model!r}, from the sites that hold "
        f"{quoted((column.name for column in query.columns), 30)}"
        for query in question.queries
    ]
    asked += ["roughly where each number lies"] * bool(question.locate)
    asked += ["about how many people are in each level, and each group of Table 1"] * question.count
    asked += ["Table 1: counts, sums and a histogram of each number"] * (question.grids is not None)
    say("The request asks for:")
    show(Bullets(asked or ["the site's public keys, and no figure"]))


def _show_old_request(request: "OldRequest", source: str) -> None:
    say(lead=f"{source}: request {request.number} of a coordinator")
    say(f"Study fingerprint: {request.study or 'none'}")
    for model, queries in request.models.items():
        say(f"Model {model!r}: asked of {quoted((s for one in queries for s in one.sites), 30)}")
    say("It asks for unsealed sums, which no site gives any more. Combine again for a new request.")


def _show_old_answer(answer: "OldAnswer", source: str) -> None:
    say(lead=f"{source}: the answer of site {answer.site!r} to request {answer.number}")
    say(f"Study fingerprint: {answer.study or 'none'}")
    for model, sums in answer.models.items():
        say(
            f"Model {model!r}: {sums.people:,} people; "
            f"{quoted((c.name for c in sums.query.columns), 30)}"
        )
    _alarm(
        "It is NOT SEALED: it shows the site's own sums.",
        "Do not send it. If it has left, see the changelog.",
    )
