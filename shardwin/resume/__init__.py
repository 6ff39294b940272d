"""The position in an epoch: its owner, its saved state, DataLoader workers and frameworks."""
