"""What `inspect` prints."""

import hashlib
from pathlib import Path
from typing import Any

from fedquantile.cli.terminal import heading, say, show_table
from fedquantile.data.study import Study
from fedquantile.errors import quoted
from fedquantile.files import read_bytes
from fedquantile.release import codec, sheet
from fedquantile.release.messages.summary import Summary, contents
from fedquantile.workflow.loading import read_file


def show_file(path: Path) -> None:
    content, source = read_bytes(path, codec.MAX_BYTES), str(path)
    found = read_file(content, source)
    if isinstance(found, Summary):
        show_sheet(found, content, source)
        return
    (_show_predictor if found.KIND.endswith("-predictor") else _show_model)(found, source)
    _show_identity(content)
    say(sheet.NOT_PRIVATE)


def show_sheet(summary: Summary, content: bytes, title: str) -> None:
    """The steward's page on a summary, whose file is or would be `content`."""
    say(f"{title}: a summary from site {summary.site!r}", "bold")
    _show_identity(content)
    say(f"Study fingerprint: {summary.study or 'none'}")
    show_holdings(summary)
    heading("What it holds (no rows)")
    items = [item for item in contents(summary) if item.numbers]
    rows = [[i.field, i.meaning, f"{i.numbers:,}", f"{i.fewest_rows:,}"] for i in items]
    rows.append(
        ["all", "", f"{sum(i.numbers for i in items):,}", f"{min(i.fewest_rows for i in items):,}"]
    )
    show_table(["field", "what it is", "numbers", "fewest rows"], rows, left=2)
    heading("The site's policy")
    show_table(["rule", "found", "result"], sheet.rules(summary), left=3)
    if loosened := sheet.loosened(summary.policy):
        say(f"LOOSER than the default policy: {', '.join(loosened)}.", "bold")
    heading(sheet.NOT_PRIVATE)
    say("What can still be inferred:")
    for line in sheet.INFERABLE:
        say(f"- {line}")


def show_holdings(summary: Summary, study: Study | None = None) -> None:
    """The rows and columns behind a summary."""
    rows, held = summary.rows, [column.name for column in summary.columns]
    left_out = f"; {rows.left_out:,} left out ({rows.reasons()})" if rows.left_out else ""
    say(f"Rows: {rows.used:,} used{left_out}")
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


def _show_identity(content: bytes) -> None:
    header = codec.header_of(content)
    say(f"{len(content):,} bytes, format {header.format_version}, fedquantile {header.software}")
    say(f"SHA-256: {hashlib.sha256(content).hexdigest()}")


def _show_model(state: Any, source: str) -> None:
    say(f"{source}: a combined quantile regression ({state.method})", "bold")
    say(f"Study fingerprint: {state.study.fingerprint if state.study else 'none'}")
    say(f"Terms: {quoted(state.result.terms, 30)}")
    say(
        "It holds no rows. It holds the coefficients with their covariance, and each site's "
        "slopes, column means and spreads, and share of the lack of fit. It reveals no more than "
        "what these sites released:"
    )
    rows = [[r.site, r.checksum[:16], f"{r.rows.used:,}", len(r.columns)] for r in state.releases]
    show_table(["site", "summary's checksum", "rows", "columns"], rows, left=2)
    for site, reason in state.left_out.items():
        say(f"Left out: {site!r}. {reason}")


def _show_predictor(state: Any, source: str) -> None:
    say(f"{source}: a predictor for site {state.site!r} ({state.method})", "bold")
    say(f"Study fingerprint: {state.study or 'none'}")
    calibration = state.calibration.rows if state.calibration else 0
    say(f"Rows behind it: {state.rows:,} fitting, {calibration:,} calibration")
    say(f"Columns: {quoted((column.name for column in state.columns), 30) or 'none'}")
    sources = [record.source for record in state.sources if record.source != state.site]
    say(f"Sources: {quoted(sources, 30) or 'none'}")
    if state.localizer is not None and state.localizer.kernel is not None:
        say("It HOLDS ROWS: the kernel method keeps the fitting rows' columns and scores.", "bold")
    else:
        say("It holds no rows.")
    say(
        "It holds fitted models, the warnings of the fit, and for each confidence level one "
        "threshold, which is one calibration row's transformed score. No disclosure policy has "
        "screened it: it is for use at the site."
    )
