"""Where files lie and where tasks run: folders, buckets, caches, locks and Dask."""
