"""The page at /shardwin on Dask's dashboard, and the cluster that serves it."""
