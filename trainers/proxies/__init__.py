"""A proxy is a short job that stands in for the whole one: one rank, a few layers and no peers."""
