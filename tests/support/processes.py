"""Processes start in milliseconds from this server, which has imported torch and the trainers."""

import multiprocessing

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    [
        "pytest",  # a new process imports its parent's main module again
        "ray",
        "torch._dynamo",
        "autotune.trainers.full",
        "autotune.trainers.gate",
        "autotune.trainers.proxies.slice",
        "autotune.trainers.proxies.trace",
    ]
)
