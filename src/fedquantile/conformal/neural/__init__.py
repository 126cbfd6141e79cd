"""PFCP as its paper configures it: engression, and a network for the density ratio."""
