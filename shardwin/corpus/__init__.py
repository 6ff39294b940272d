"""The corpus: views, splits, times and statistics."""
