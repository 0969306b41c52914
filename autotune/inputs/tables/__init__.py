"""Run tables, which are CSV files of training runs and their measurements, are read here."""
