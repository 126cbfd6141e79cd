"""Tables as people save them: reading, typing and writing."""
