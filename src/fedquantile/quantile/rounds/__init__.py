"""The pooled fit, reached by rounds of sums."""
