"""The Hugging Face Trainer and TRL, under Accelerate."""
