"""The personalized conformal regressor and classifier."""
