"""A study's steps, as the commands and the live transport call them."""
