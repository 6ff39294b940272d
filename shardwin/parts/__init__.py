"""Where rows lie: in a store's Zarr arrays, or in the caller's own."""
