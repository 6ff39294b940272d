"""Watching a run: the report, its verdict and the dashboard."""
