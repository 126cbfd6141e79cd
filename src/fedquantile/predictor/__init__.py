"""The library's own point predictor: small models that travel as arrays, and their stack."""
