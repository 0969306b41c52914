"""This package runs things: a sweep with its confirmation runs, one recipe, or a calibration.

`sweep.py` is the way in. `loop/` drives the trials, and `runners/` runs them. What to run next is
decided by modules that run nothing: `scheduler`, `promotion`, `resume`, `time_budget` and
`confirmation/`.
"""
