"""The format: manifest, shards, index, and views of a corpus."""
