"""The mathematics of localized and personalized conformal prediction."""
