"""The parts of benchmark_search.py: simulated and published sweeps, the methods, and scores."""
