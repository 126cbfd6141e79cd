"""Quantile regression, on one table and across sites."""
