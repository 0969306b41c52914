"""This stands for Megatron-LM's script. It prints its step lines, and imports no torch.

By its log, a larger micro-batch is faster. Each node notes its start in the file `starts`, and then
takes one step, and no more for as long as there is a file `hold`.
"""

import argparse
import json
import os
import sys
import time
from itertools import count
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--micro-batch-size", "--global-batch-size", "--exit-interval"):
    parser.add_argument(flag, type=int)
flags, _ = parser.parse_known_args()
start = {name: os.environ.get(name) for name in ("SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES", "SITE")}
with Path("starts").open("a") as starts:
    starts.write(json.dumps(start | {"launch": json.loads(os.environ["LAUNCH"])}) + "\n")

step_ms = 500 + 500 / flags.micro_batch_size
for step in count(1):
    sys.stdout.write(
        f" iteration {step:8}/  500000 | consumed samples: {step * flags.global_batch_size:12} |"
        f" elapsed time per iteration (ms): {step_ms:.1f} | learning rate: 3.000000E-04 |"
        f" global batch size: {flags.global_batch_size:5} | lm loss: 1.0E+01 | grad norm: 1.000 |\n"
    )
    while Path("hold").exists():
        time.sleep(0.05)
    if step == flags.exit_interval:
        break
    time.sleep(0.01)
