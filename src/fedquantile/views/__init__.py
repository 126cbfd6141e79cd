"""Results for people: in the terminal, in print, as plots and as a page."""
