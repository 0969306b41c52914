"""The sweep: its loop, its confirmation runs and the quality gate."""
