"""The orders in which an epoch's draws are served. An order works from integers alone, and does no I/O."""
