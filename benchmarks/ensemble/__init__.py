"""The one-shot ensemble: the paper's experiments, inference, broken assumptions and scale."""
