"""What `inspect` prints of a predictor."""

from typing import Any

from fedquantile.cli.terminal import say, show
from fedquantile.conformal.state import rows_path
from fedquantile.conformal.text import overview, weights_blocks, weights_table


def show_predictor(state: Any, source: str) -> None:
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
