"""The project's words as frozen dataclasses. Only the standard library is imported here."""
