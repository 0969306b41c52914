"""A runner runs a sweep's trials, and turns any ending of one into an outcome.

`protocol.py` says what every runner does, and `selection.py` picks the runners for a request. To
add one, write its module, list it in `selection.RUNNERS`, and declare its kind and capabilities in
`autotune/schema/trainer.py`. A preset in `conf/trainer/` then lets `trainer=` name it.
"""
