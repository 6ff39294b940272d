"""Small tools that know nothing of time series."""
