"""The sweep's loop searches, promotes the best screened recipes, and confirms the finalists.

`run.py` puts the phases in order. They speak only to the `Runner` protocol, and never ask which
kind of trainer is behind it.
"""
