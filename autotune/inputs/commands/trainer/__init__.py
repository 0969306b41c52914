"""Read and edit a command that is built on the Hugging Face Trainer."""
