"""Showing what the loader does: before a run (preview, plot, bench) and during it (dashboard)."""
