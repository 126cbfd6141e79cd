"""What `inspect` prints of a request and of an answer."""

from pathlib import Path

from fedquantile.cli.sheets import show_identity
from fedquantile.cli.terminal import heading, say, show_table
from fedquantile.disclosure import codec, sheet
from fedquantile.disclosure.messages.sums import Query, RoundAnswer, RoundRequest
from fedquantile.errors import quoted
from fedquantile.files import read_bytes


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
    say(f"{source}: request {request.number} of a coordinator", "bold")
    show_identity(content)
    say(f"Study fingerprint: {request.study or 'none'}")
    for model, queries in request.models.items():
        for query in queries:
            heading(f"Model {model!r}: asked of {quoted(query.sites, 30)}")
            _show_query(query)
    say()
    say(
        "It holds slopes from what the sites have released, and a mark of each one's summary. It "
        "asks how well those slopes fit a site's rows. It runs nothing, and cannot loosen a "
        "policy. Each set of slopes counts towards the site's max_answers."
    )


def _show_answer(answer: RoundAnswer, content: bytes, source: str) -> None:
    say(f"{source}: the answer of site {answer.site!r} to request {answer.number}", "bold")
    show_identity(content)
    say(f"Study fingerprint: {answer.study or 'none'}")
    for model, sums in answer.models.items():
        heading(f"Model {model!r}: {sums.rows:,} rows of {sums.people:,} people")
        _show_query(sums.query)
        rows = [
            [i.field, i.meaning, f"{i.numbers:,}", f"{i.fewest_rows:,}"] for i in sums.contents()
        ]
        show_table(["field", "what it is", "numbers", "fewest people"], rows, left=2)
    heading(sheet.NOT_PRIVATE)
    if not sheet.order_statistics([i for sums in answer.models.values() for i in sums.contents()]):
        say(
            "No number is one row's value. The sums are of rows with a little secret noise, the "
            "same in every answer, so all answers together give no exact value either. A "
            "coordinator who forges requests could learn rough values of someone in a rare level."
        )
    else:
        say("Its sums are UNSMOOTHED: an intercept is one row's residual.", "bold")


def _show_query(query: Query) -> None:
    say(f"Columns: {quoted((column.name for column in query.columns), 30)}")
    say(f"Quantiles: {', '.join(f'{quantile:g}' for quantile in query.quantiles)}")
    kind = "smoothed" if query.smoothed else "UNSMOOTHED, which needs allow_unsmoothed_rounds"
    say(f"Sets of slopes at each: {len(query.points)}. The sums are {kind}.")
