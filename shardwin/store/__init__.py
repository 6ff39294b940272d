"""The store's format: manifest, index, shards and checksums."""
