"""Step 4: each row's label, from a column, a file or a table of ranges, as a class id."""
