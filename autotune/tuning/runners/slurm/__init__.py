"""With `launcher=slurm`, each run is a job in the queue.

`pool.py` runs trials through `queue.py`, which submits, polls and cancels each `job.py`. Logs and
hook reports are read by the same code as for a command on this machine.
"""
