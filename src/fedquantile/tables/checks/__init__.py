"""Checks that refuse cells which would give a wrong result."""
