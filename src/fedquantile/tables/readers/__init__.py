"""Readers of each kind of file, which all end in a `RawTable`."""
