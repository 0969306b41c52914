"""The parts of scripts/fit_allocator.py."""
