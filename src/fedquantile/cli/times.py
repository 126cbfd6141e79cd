"""The coverage of censored times, as the terminal shows it."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedquantile.cli.terminal import say, show_table
from fedquantile.conformal.censored import TimeCoverage


def show_time_coverage(found: Mapping[float, TimeCoverage], *, quantiles: bool) -> None:
    for level, (surely, possibly, estimate) in found.items():
        what = f"of quantile {level} (at or below)" if quantiles else f"at {level}"
        weighted = (
            "The follow-up is too short to tell more"
            if np.isnan(estimate)
            else f"It is about {estimate:.3f} if, given the columns, censoring is independent"
        )
        text = f"Coverage {what}: from {surely.mean():.3f} to {possibly.mean():.3f}"
        open_rows = np.count_nonzero(possibly & ~surely)
        say(f"{text} of {len(surely):,} rows, as censoring leaves {open_rows:,} open. {weighted}.")


def show_held_out_times(table: pd.DataFrame) -> None:
    """A line for each site, of which `table` has two: alone, and then borrowing."""
    rows = [
        [
            "All sites" if pd.isna(row.site) else row.site,
            f"{row.rows:,}",
            f"{alone.coverage:.2f}, {row.coverage:.2f}",
            f"{alone.coverage_at_most:.2f}, {row.coverage_at_most:.2f}",
            f"{alone.median_lower:.4g}, {row.median_lower:.4g}",
            f"{row.with_upper:.0%}",
        ]
        for alone, row in zip(table[::2].itertuples(), table[1::2].itertuples(), strict=True)
    ]
    show_table(["site", "rows", "surely held", "at most", "median lower", "with upper"], rows)
    say(
        "Each pair of figures is alone, then borrowing. A time that is censored before its lower "
        "bound may or may not be held."
    )
