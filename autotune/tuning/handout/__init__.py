"""`ask` hands a sweep's next trial to whoever will run it, and `tell` records it from its log.

Both open the sweep's folder as `sweep` does, for a moment, and start no runner.
"""
