"""What a sweep stores: its folder, its records and the mirror in MLflow."""
