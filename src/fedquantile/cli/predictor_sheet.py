"""What `inspect` prints of a predictor."""

from typing import Any

from fedquantile.cli.terminal import say
from fedquantile.conformal.private import rows_path
from fedquantile.errors import quoted


def show_predictor(state: Any, source: str) -> None:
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
        "It holds fitted models, the warnings of the fit, rounded quantiles of the standardised "
        "errors, and limits that may each be one calibration row's transformed score. No "
        "disclosure policy has screened it: it is for use at the site."
    )
    if state.calibration and state.calibration.private_rows:
        say(f"A second file, {rows_path(source)}, HOLDS ROWS and must stay at the site.", "bold")
