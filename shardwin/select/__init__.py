"""Which windows there are, and which an epoch keeps: window rules, counts and balance."""
