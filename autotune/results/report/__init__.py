"""One HTML page for a sweep or a plan, which needs no network."""
