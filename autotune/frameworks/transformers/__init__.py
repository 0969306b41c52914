"""This folder holds all that is specific to the Hugging Face Trainer and TRL, under Accelerate."""
