"""These modules print each command's summary for people to read."""
