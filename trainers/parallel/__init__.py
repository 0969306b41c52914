"""One module for each kind of parallelism."""
