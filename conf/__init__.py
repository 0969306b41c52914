"""The default config and the presets of each Hydra config group are in this package."""
