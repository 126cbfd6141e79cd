"""Table 1 and the flow of rows."""
