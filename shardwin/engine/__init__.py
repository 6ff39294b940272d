"""Turning an epoch's draws into batches: read tasks, the shuffle buffer, gathering and devices."""
