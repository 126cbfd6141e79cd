"""What `inspect` prints."""

import hashlib
from pathlib import Path
from typing import Any

from fedquantile.cli.terminal import say, show
from fedquantile.disclosure import codec, sheet
from fedquantile.disclosure.messages.scores import ScoreSummary
from fedquantile.disclosure.messages.summary import Summary, contents
from fedquantile.disclosure.messages.sums import Query, RoundAnswer, RoundRequest
from fedquantile.disclosure.overlap import fewest_differing
from fedquantile.document import Grid, Heading
from fedquantile.errors import DisclosureWarning, quoted
from fedquantile.files import read_bytes
from fedquantile.notes import warn
from fedquantile.steps.loading import read_file
from fedquantile.study.study import Study


def show_file(path: Path) -> None:
    content, source = read_bytes(path, codec.MAX_BYTES), str(path)
    if codec.kind_of(content, source=source) == ScoreSummary.KIND:
        _show_scores(codec.decode(content, ScoreSummary, source=source), source)
    elif isinstance(found := read_file(content, source), Summary):
        show_sheet(found, content, source)
        return
    else:
        from fedquantile.cli.predictor_sheet import show_predictor

        (show_predictor if found.KIND.endswith("-predictor") else _show_models)(found, source)
    show_identity(content)
    say(sheet.NOT_PRIVATE)


def show_sheet(summary: Summary, content: bytes, title: str) -> None:
    """The steward's page on a summary, whose file is or would be `content`."""
    say(lead=f"{title}: a summary from site {summary.site!r}")
    show_identity(content)
    say(f"Study fingerprint: {summary.study or 'none'}")
    show_holdings(summary)
    items = [item for item in contents(summary) if item.numbers]
    exposed = sheet.order_statistics(items)
    show(Heading("What it holds" if exposed else "What it holds (no rows)"))
    rows = [[i.field, i.meaning, f"{i.numbers:,}", f"{i.fewest_rows:,}"] for i in items]
    rows.append(
        ["all", "", f"{sum(i.numbers for i in items):,}", f"{min(i.fewest_rows for i in items):,}"]
    )
    show(Grid(["field", "what it is", "numbers", "fewest rows"], "nn", rows))
    if exposed:
        remedy = (
            "The site's policy allows that (allow_order_statistics)."
            if summary.policy.allow_order_statistics
            else "It is from an earlier release. Do not send it: summarize again. If it has left, "
            "see 'Summaries of format 1' on the manual's privacy page."
        )
        _alarm("This summary", remedy)
    show(Heading("The site's policy"))
    show(Grid(["rule", "found", "result"], "nnn", sheet.rules(summary)))
    say(
        f"The rules on a dominant {'row' if summary.rows.units == summary.rows.used else 'person'}"
        f" need the rows, so a file cannot show them. {len(summary.withheld)} column(s) withheld. "
        f"A count of fewer than {summary.policy.min_cell} rows left out is given as 0."
    )
    if summary.models:
        say(
            "Nor can a file show the rule that the models' rows are the same, or differ by at "
            f"least {fewest_differing(summary.policy)} people."
        )
    if loosened := sheet.loosened(summary.policy):
        say(lead=f"LOOSER than the default policy: {', '.join(loosened)}.")
    show(Heading(sheet.NOT_PRIVATE))
    say("What can still be inferred:")
    for line in sheet.inferable(items):
        say(f"- {line}")


def show_holdings(summary: Summary, study: Study | None = None) -> None:
    """The rows and columns behind a summary."""
    rows, held = summary.rows, [column.name for column in summary.columns]
    left_out = f"; {rows.left_out:,} left out ({rows.reasons()})" if rows.left_out else ""
    people = "" if rows.units == rows.used else f", of {rows.units:,} people"
    say(f"Rows: {rows.used:,} used{people}{left_out}")
    if rows.events:
        say(f"Events: {rows.events:,}; the other times are censored")
    for part in (model.quantile for model in summary.models.values()):
        if beyond := ", ".join(f"{q:g}" for q in part.asked if q > part.reach):
            say(f"Not fitted, since the follow-up reaches only quantile {part.reach:g}: {beyond}")
    if rows.imputed:
        say(f"Imputed: {rows.imputed_cells:,} empty or rare cells in {rows.imputed:,} rows")
    named = {*held, *summary.withheld, *summary.sparse}
    lists = {
        "Columns": held,
        "Classes": summary.classes,
        "Withheld by the policy (only the name leaves)": summary.withheld,
        "Too many empty cells (only the name leaves)": summary.sparse,
        "Not held": [c.name for c in study.columns if c.name not in named] if study else [],
    }
    for label, names in lists.items():
        if names:
            say(f"{label}: {quoted(names, 30)}")
    for name, model in summary.models.items():
        without = f", withholding {quoted(model.withheld)}" if model.withheld else ""
        say(f"Model {name!r}: {model.formula or 'all columns'}; {model.rows.used:,} rows{without}")
    for name, reason in summary.models_left_out.items():
        say(f"Model {name!r} is left out. {reason}")


def _alarm(subject: str, remedy: str) -> None:
    """On the sheet, which may be printed and filed, and as a warning too."""
    say(lead=f"{subject} {sheet.THROUGH_ROWS} {remedy}")
    warn(DisclosureWarning, f"{subject} passes through rows, whose outcomes can be read off.")


def show_identity(content: bytes) -> None:
    header = codec.header_of(content)
    say(f"{len(content):,} bytes, format {header.format_version}, fedquantile {header.software}")
    say(f"SHA-256: {hashlib.sha256(content).hexdigest()}")


def _show_models(state: Any, source: str) -> None:
    models = state.models
    what = (
        f"{len(models)} combined quantile regressions"
        if len(models) > 1
        else "a combined quantile regression"
    )
    say(lead=f"{source}: {what} ({models[0].method})")
    say(f"Study fingerprint: {state.study.fingerprint if state.study else 'none'}")
    for model in models:
        say(f"Terms{f' of {model.name!r}' if model.name else ''}: {quoted(model.result.terms, 30)}")
    say(
        "It holds no rows. It holds the coefficients with their covariance, and each site's "
        "slopes, column means and spreads, and share of the lack of fit. It reveals no more than "
        "what these sites released:"
    )
    rows = [[r.site, r.checksum[:16], f"{r.rows.used:,}", len(r.columns)] for r in state.releases]
    show(Grid(["site", "summary's checksum", "rows", "columns"], "nn", rows))
    if exact := [r.site for r in state.releases if sheet.order_statistics(r.items)]:
        _alarm(
            f"The fit that it keeps of {quoted(exact)}",
            "Guard this file as you do those summaries, or combine again from smoothed ones.",
        )
    if any(model.method == "exact" for model in models):
        _alarm("Its pooled fit", "The default method and 'iterative' do not.")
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


def show_round(path: Path) -> bool:
    """Show the file if it is a request or an answer, and return whether it was."""
    content, source = read_bytes(path, codec.MAX_BYTES), str(path)
    kind = codec.kind_of(content, source=source)
    if kind == RoundRequest.KIND:
        _show_request(codec.decode(content, RoundRequest, source=source), content, source)
    elif kind == RoundAnswer.KIND:
        _show_answer(codec.decode(content, RoundAnswer, source=source), content, source)
    return kind in (RoundRequest.KIND, RoundAnswer.KIND)


def _show_request(request: RoundRequest, content: bytes, source: str) -> None:
    say(lead=f"{source}: request {request.number} of a coordinator")
    show_identity(content)
    say(f"Study fingerprint: {request.study or 'none'}")
    for model, queries in request.models.items():
        for query in queries:
            show(Heading(f"Model {model!r}: asked of {quoted(query.sites, 30)}"))
            _show_query(query)
    say()
    say(
        "It holds slopes from what the sites have released, and a mark of each one's summary. It "
        "asks how well those slopes fit a site's rows. It runs nothing, and cannot loosen a "
        "policy. Each set of slopes counts towards the site's max_answers."
    )


def _show_answer(answer: RoundAnswer, content: bytes, source: str) -> None:
    say(lead=f"{source}: the answer of site {answer.site!r} to request {answer.number}")
    show_identity(content)
    say(f"Study fingerprint: {answer.study or 'none'}")
    for model, sums in answer.models.items():
        show(Heading(f"Model {model!r}: {sums.rows:,} rows of {sums.people:,} people"))
        _show_query(sums.query)
        rows = [
            [i.field, i.meaning, f"{i.numbers:,}", f"{i.fewest_rows:,}"] for i in sums.contents()
        ]
        show(Grid(["field", "what it is", "numbers", "fewest people"], "nn", rows))
    show(Heading(sheet.NOT_PRIVATE))
    if not sheet.order_statistics([i for sums in answer.models.values() for i in sums.contents()]):
        say(
            "No number is one row's value. The sums are of rows with a little secret noise, the "
            "same in every answer, so all answers together give no exact value either. A "
            "coordinator who forges requests could learn rough values of someone in a rare level."
        )
    else:
        say(lead="Its sums are UNSMOOTHED: an intercept is one row's residual.")


def _show_query(query: Query) -> None:
    say(f"Columns: {quoted((column.name for column in query.columns), 30)}")
    say(f"Quantiles: {', '.join(f'{quantile:g}' for quantile in query.quantiles)}")
    kind = "smoothed" if query.smoothed else "UNSMOOTHED, which needs allow_unsmoothed_rounds"
    say(f"Sets of slopes at each: {len(query.points)}. The sums are {kind}.")
