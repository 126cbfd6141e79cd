"""Tables as people save them: from a file's bytes to typed columns."""
