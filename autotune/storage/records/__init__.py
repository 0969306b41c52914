"""The records in `study.db` and `sweep.json`: their format, and conversions to and from it."""
