"""The sentences that the terminal and the report share."""
