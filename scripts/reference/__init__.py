"""The generator of docs/reference.md. scripts/write_reference.py runs it."""
