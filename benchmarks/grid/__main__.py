"""Run the grid: every cell with a few repeats, and those in doubt with more."""

import re
from collections import Counter
from functools import partial

import numpy as np

from benchmarks.grid.cells import Cell, cells
from benchmarks.grid.judge import recoding_changes, verdicts
from benchmarks.grid.studies import fit, simulate
from benchmarks.harness import Store, markdown, parser

BATCH = 50


def batch(cell: Cell, start: int) -> list[dict]:
    return [fit(cell, simulate(cell, repeat)) for repeat in range(start, start + BATCH)]


def repeated(store: Store, cell: Cell, most: int) -> list[dict]:
    """Fits until all the figures are clearly within their limits, or one is clearly not."""
    fits = []
    while len(fits) < most:
        fits += store.get([cell, len(fits)], partial(batch, cell, len(fits)))
        margin = min((one.margin() for one in verdicts(cell, fits)), default=np.inf)
        if margin < -4 or (margin > 1 and len(fits) >= 2 * BATCH):
            break
    return fits


def invariance(cell: Cell) -> str:
    rows = simulate(cell, 0)
    both = fit(cell, rows), fit(cell, rows, recoded=True)
    if refused := sum("refused" in one for one in both):
        return "only one refused" if refused == 1 else ""
    return "{:.1f}, ×{:.2f}".format(*recoding_changes(*both))


def line(store: Store, cell: Cell, most: int, each_term: bool) -> list[list[object]]:
    fits = repeated(store, cell, most)
    found, refusals = verdicts(cell, fits), Counter(f["refused"] for f in fits if "refused" in f)
    refused = f"{refusals.total() / len(fits):.0%}"
    if not found:
        return [[cell, len(fits), refused, *[""] * 6, next(iter(refusals), "no limits")[:200]]]
    used = f"{np.mean([one['used'] for one in fits if 'used' in one]):.0%}"
    recoded = store.get([cell, "recoded"], partial(invariance, cell))
    return [
        [
            *(cell, len(fits), refused, used, recoded, one.kind),
            *(f"{one.bias:+.2f}", f"{one.error_ratio:.2f}", f"{one.coverage:.1%}"),
            "holds" if one.margin() >= 0 else "OFF",
        ]
        for one in (found if each_term else [min(found, key=lambda one: one.margin())])
    ]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", default="", help="a pattern that the cells' names match")
    arguments.add_argument("--most", type=int, default=1000, help="repeats of a cell in doubt")
    arguments.add_argument("--each-term", action="store_true", help="not just the worst term")
    given = arguments.parse_args()
    store, most = Store(given.out, "grid"), BATCH if given.quick else given.most
    header = ["cell", "repeats", "refused", "used", "recoded", "term", "bias", "error", "coverage"]
    print(markdown([*header, "verdict"], []))
    for cell in cells():
        if re.search(given.only, str(cell)):
            for row in line(store, cell, most, given.each_term):
                print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
