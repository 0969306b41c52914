"""A GPU for a machine that has none: torch sees it, and its tensors have shapes but no values.

This package also runs in the user's own Python, so it imports only torch and the standard library.
`guard.py` and `records.py` import no torch. The other modules change torch for good, so only a
process that is there for that may import them, after `guard.load_guard`.
"""
