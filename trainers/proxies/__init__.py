"""Short jobs that stand in for the whole one: one rank of it and a few layers, with no peers."""
