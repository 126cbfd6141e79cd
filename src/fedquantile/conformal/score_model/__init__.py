"""The distribution of a conformity score given the columns, at one site and across sites."""
