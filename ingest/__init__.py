"""Raw files to a store."""
