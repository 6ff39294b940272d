"""Running Dask tasks: in threads of this process, or on a cluster."""
