"""Simulated studies with known coefficients, in which every pair of features occurs together."""
