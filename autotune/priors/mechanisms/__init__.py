"""The mechanisms that a framework's profile composes, one module for each kind.

Each module has a table from the names that a profile may state to their cost models.
"""
