"""Memory and time predicted from physical inputs, for all recipes at once."""
