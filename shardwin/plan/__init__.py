"""Which windows, in which order, on which rank: arithmetic on counts, with no I/O."""
