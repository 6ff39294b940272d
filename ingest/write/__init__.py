"""Step 5: a task writes each part, and the calling process commits it."""
