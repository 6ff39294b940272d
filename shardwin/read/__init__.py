"""Dask tasks that scan labels and read groups, and where they run."""
