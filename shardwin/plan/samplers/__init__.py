"""Samplers: epochs whose windows the caller names, or that follow a rule other than a shuffle."""
