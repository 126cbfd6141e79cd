"""From a file or a frame to a site's rows, and from those to a design matrix."""
