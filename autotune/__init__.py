"""Find the fastest way to train a model on a cluster, with a few short real trials."""

__version__ = "0.1.0"
