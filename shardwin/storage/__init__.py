"""Where a store's files lie: local folders, buckets, the disk cache, and the writer's lock."""
