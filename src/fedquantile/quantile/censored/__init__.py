"""Quantile regression of a time that may be censored on the right."""
