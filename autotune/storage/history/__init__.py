"""Gather the runs that `search.history` names, from files and from MLflow."""
