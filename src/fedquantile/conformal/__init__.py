"""Prediction intervals and label sets for one site, which borrow from the others."""
