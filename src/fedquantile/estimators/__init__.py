"""The public classes: frames in, named results out."""
