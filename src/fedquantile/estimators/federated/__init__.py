"""The federated quantile regression."""
