"""The report is one HTML page that needs no network."""
