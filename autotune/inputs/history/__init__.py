"""Read the runs of `search.history` that no run table holds, such as those in logs."""
