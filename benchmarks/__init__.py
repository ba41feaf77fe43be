"""Times fastdrop, counts what it launches and keeps, and publishes the results. See `python -m benchmarks --help`."""
