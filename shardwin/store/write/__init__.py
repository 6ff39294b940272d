"""Writing parts, and committing them as a new version of a store."""
