"""The mirror of a sweep in MLflow, and the server that shows it."""
