"""In which order the kept windows come, and on which rank. It is arithmetic on counts, with no I/O."""
