"""The protocols of the personalized conformal prediction paper, as functions of a seed."""

from benchmarks.protocols.draws import NAMES, REAL, draw, draws_with_predictions
from benchmarks.protocols.rows import Draw, Law, Rows, Site

__all__ = ["NAMES", "REAL", "Draw", "Law", "Rows", "Site", "draw", "draws_with_predictions"]
