"""The commands that check or change an existing store."""
