"""Personalized conformal prediction against its paper, its baselines, MAPIE and crepes."""
