"""Small models that travel as arrays."""
