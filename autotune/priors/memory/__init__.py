"""The memory of a rank, by pipeline stage and by category."""
