"""The one-shot ensemble: its stability, its test of fit, and broken assumptions."""
