"""What a sweep leaves behind: its folder, and the mirror in MLflow."""
