"""These modules write the sentences and table cells that the terminal and the report share."""
