"""Checks of what cells mean, shared by every command and estimator.

`as_table` and `make_rows` run them on whatever rows they type, and the draft on each column.
"""
