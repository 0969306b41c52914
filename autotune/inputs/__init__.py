"""The door: overrides, Hydra configs and Hugging Face configs in; typed objects or a clear error out."""
