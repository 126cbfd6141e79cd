"""The library's own point predictor, which borrows from the sources."""
