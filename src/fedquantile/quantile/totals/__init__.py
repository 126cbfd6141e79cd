"""The pooled fit from sealed totals: what a site adds, and what the coordinator makes of it."""
