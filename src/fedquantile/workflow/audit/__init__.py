"""How much a summary would reveal of a site's rows, measured by attacking summaries of them."""
