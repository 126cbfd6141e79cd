"""The paper's PFCP on a table with real sites, set up as in the paper's protocols."""

import numpy as np
import pandas as pd

from benchmarks.borrowing.cases import Case, joined
from benchmarks.conformal.ours import paper_pfcp
from benchmarks.protocols import Draw, Rows, Site
from benchmarks.protocols.draws import train_networks, with_predictions
from benchmarks.protocols.tables import standardised

SOURCE_ROWS = 300  # as in the protocols


def paper_regions(case: Case) -> np.ndarray:
    """Intervals or sets at the test rows. Networks take standardised numbers only."""
    parts = [case.fitting, case.calibration, case.test, *case.sources.values()]
    everything = joined(*parts)
    X = standardised(pd.get_dummies(everything.X))
    unit = 1.0 if case.classes else everything.y.std()
    y = np.searchsorted(case.classes, everything.y) if case.classes else everything.y / unit
    positions = np.split(np.arange(len(y)), np.cumsum([len(part.y) for part in parts])[:-1])
    fitting, calibration, test, *sources = map(Rows(X, y).take, positions)
    rng = np.random.default_rng(0)

    def site(name: str, rows: Rows, pieces: int) -> Site:
        order = rng.permutation(len(rows))[:SOURCE_ROWS]
        return Site(name, *map(rows.take, np.split(order, [len(order) // pieces])))

    draw = Draw(
        name="table",
        seed=0,
        target=site(case.site, fitting, 2),
        calibration=calibration,
        test=test,
        sources=tuple(
            site(name, rows, 3) for name, rows in zip(case.sources, sources, strict=True)
        ),
        clusters=np.zeros(len(test), int),
        classes=case.classes,
    )
    regions = paper_pfcp(with_predictions(draw, train_networks([draw])[0]))
    return regions if case.classes else regions * unit
