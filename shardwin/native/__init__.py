"""The gather in C, and its plain fallback."""
