"""The parts of `scripts/golden_master.py`."""
