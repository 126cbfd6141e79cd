"""The one-shot weighted ensemble: each site's fit, and how the fits are combined."""
