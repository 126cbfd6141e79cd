"""Predictions at small real targets, against the first release and other libraries."""
