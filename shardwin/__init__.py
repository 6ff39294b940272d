"""Shuffled, class-balanced sliding windows from time series far larger than RAM."""
