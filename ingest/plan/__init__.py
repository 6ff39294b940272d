"""Step 2: which sources go into which parts, and with what schema."""
