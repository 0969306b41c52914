"""The rule of each recipe field, with one file for each family of techniques."""
