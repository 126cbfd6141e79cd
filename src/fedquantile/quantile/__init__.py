"""The mathematics of quantile regression, at one site and across sites."""
