"""Choose the layers of each pipeline stage, and how many of them it recomputes.

The solver has no cost model of its own. It asks the prior about every run of layers that a stage
may hold, and a dynamic programme then picks one run for each stage.
"""
