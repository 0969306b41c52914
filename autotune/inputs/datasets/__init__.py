"""Read `job.dataset`, and count the tokens of its examples as a fine-tuning tool would."""
