"""This package defines the records in `study.db` and `sweep.json`, and converts them."""
