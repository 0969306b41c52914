"""The recipe space, the order in which it is tried, and the Optuna study that records it."""
