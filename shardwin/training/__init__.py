"""The position in training: saved states, ranks, DataLoader workers and frameworks."""
