"""Predictions at small real targets, against other libraries."""
