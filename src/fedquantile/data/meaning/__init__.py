"""Checks of what cells mean, shared by every command and estimator.

Each refuses on strong evidence only, and names the setting that settles the matter either way.
"""
