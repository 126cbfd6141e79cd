"""Table 1 and the flow of rows, from the sites' summaries."""
