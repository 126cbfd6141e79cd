"""Everything that may leave a site: message types, their codec and the disclosure policy."""
