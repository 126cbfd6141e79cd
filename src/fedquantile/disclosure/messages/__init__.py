"""The parts of the files that leave a site."""
