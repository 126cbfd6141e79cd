"""The protocols of the personalized conformal prediction paper, as functions of a seed.

The target has n rows each for its point predictor, its scores and calibration. A source has n rows
for its own predictor and 2n for its scores (BIO: 150 and 150; DERMA: 250 and 250).

`synthetic` defines S1 and S2, `tables` each real table's columns and transforms, `real` how its
rows are dealt, and `networks` the predictors. Clusters come from k-means on the target's columns
(DERMA's are its classes), and are the same in every repeat. The fixed pools of BIO and CONCRETE are
our own draws.
"""

from benchmarks.protocols.draws import NAMES, REAL, draw, draws_with_predictions
from benchmarks.protocols.rows import Draw, Law, Rows, Site

__all__ = ["NAMES", "REAL", "Draw", "Law", "Rows", "Site", "draw", "draws_with_predictions"]
