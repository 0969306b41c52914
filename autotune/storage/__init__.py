"""This package stores a sweep: its folder, its records and its mirror in MLflow."""
