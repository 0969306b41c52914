"""The ways to run a trial. Each turns any ending into an outcome."""
