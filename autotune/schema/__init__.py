"""Settings, records and results as frozen dataclasses. Only the standard library is imported."""
