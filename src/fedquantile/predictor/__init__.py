"""A model of an outcome or a score: the sources' models as a prior, and a linear layer on them."""
