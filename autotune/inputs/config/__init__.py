"""Command-line settings and Hydra configs, read into a typed request."""
