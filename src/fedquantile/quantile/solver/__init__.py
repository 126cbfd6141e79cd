"""The exact quantile regression solver."""
