"""What `shardwin plan`, `bench` and `show` work out before any training."""
