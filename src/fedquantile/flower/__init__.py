"""The live transport, on Flower."""
