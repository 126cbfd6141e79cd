"""A study's steps, as the command line and the live transport call them."""
