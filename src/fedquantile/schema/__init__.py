"""The study, and the way from a user's frame to a design matrix."""
