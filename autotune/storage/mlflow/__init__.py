"""This package mirrors a sweep in MLflow, and starts the server that shows it."""
