"""The baselines that pool scores."""
