"""The one-shot ensemble: the paper's experiments, inference and broken assumptions."""
