"""Evaluation of what only files of format 1 hold. Nothing here is fitted any more."""
