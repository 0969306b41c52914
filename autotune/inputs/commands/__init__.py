"""Read the user's own training command and its config files, and make edited copies of them."""
