"""This stands for a user's training script. It does not import torch, so it starts at once.

    python script.py RECIPE_FILE [FAULT]

It never ends by itself. By its log a step takes 1 s at micro_batch=1, and less with a larger
micro-batch or with `extra.mode=fast`.
"""

import json
import os
import sys
import time
from itertools import count
from pathlib import Path

recipe = json.loads(Path(sys.argv[1]).read_text())
micro_batch = recipe["micro_batch"]
fault = sys.argv[2] if len(sys.argv) > 2 else ""
sys.stdout.write(json.dumps({"pid": os.getpid()}) + "\n")
if fault == "by-micro-batch":
    fault = {2: "crash", 4: "hang", 8: "oom"}.get(micro_batch)
if fault == "oom":
    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
if fault == "crash":
    raise ValueError("no such tokenizer")
if fault == "hang":
    time.sleep(600)
step_time_s = 0.5 + 0.5 / micro_batch
if recipe.get("extra", {}).get("mode") == "fast":
    step_time_s /= 2
for step in count(1):
    figures = {"step": step, "step_time_s": step_time_s, "peak_gib": 2 + micro_batch / 4}
    sys.stdout.write(json.dumps({"autotune": figures}) + "\n")
    time.sleep(0.005)
