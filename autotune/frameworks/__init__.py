"""One folder for each training framework: its limits, its config keys and its log format."""
