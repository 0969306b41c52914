"""A model's shape, read from a Hugging Face config.json."""
