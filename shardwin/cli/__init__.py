"""The shardwin command."""
