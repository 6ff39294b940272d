"""Delimited text: bytes to lines, lines to a dialect, and blocks of lines to batches."""
