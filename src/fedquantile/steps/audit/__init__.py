"""Attacks on a summary of the site's own rows."""
