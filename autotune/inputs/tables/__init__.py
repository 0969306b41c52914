"""Run tables: CSV files of training runs and what they measured."""
