"""This package holds the recipe space, the sampler that orders it, and the Optuna study."""
