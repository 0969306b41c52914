"""One module for each section of the config, which turns its keys into a typed object."""
