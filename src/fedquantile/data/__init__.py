"""The study, a site's rows, the design matrix, and splits of the rows."""
