"""Step 1: which files a command names, and how to tell that one has changed."""
