"""Step 3: a source's table as series of checked rows, in the store's columns and dtypes."""
