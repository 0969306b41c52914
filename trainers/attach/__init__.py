"""The hook runs inside each rank of the user's own command, in the user's own Python.

The driver copies this folder, with meter.py and probe.py, into the sweep's folder, and puts that
on PYTHONPATH. So it may import only the standard library and what the user's script has imported,
and must run on Python 3.10. `install.py` is where it starts.
"""
