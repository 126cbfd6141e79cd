"""Drafting a study from one site's table."""
