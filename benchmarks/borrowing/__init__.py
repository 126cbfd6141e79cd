"""How much the library's own predictor gains by borrowing from sources."""
