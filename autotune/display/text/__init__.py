"""Sentences and table cells that the terminal and the report share."""
