"""Time and memory, against the peers and the limits."""
