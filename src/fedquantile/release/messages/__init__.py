"""Everything that may leave a site, as frozen and validated records."""
