"""A model's shape is read here from a Hugging Face config.json."""
