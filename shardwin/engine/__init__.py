"""Moving rows from wherever they lie to wherever they are wanted, checked and converted on the way."""
