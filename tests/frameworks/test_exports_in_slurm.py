"""A real Slurm and a real torchrun put a mixed cluster's ranks where the export says."""

import sys

import pytest

from support.exports import exported
from support.slurm import WHAT_SLURM_NEEDS, can_start_slurm, two_node_slurm, wait_until

pytestmark = pytest.mark.heavy

JOB = (
    "model=llama3.2-1b model.layers=6 cluster=2xh100+1xa100-80gb job.seq_len=512 "
    "job.global_batch=6 framework=megatron parallelism=none memory=none recipe.pp=3 "
    "recipe.stage_devices=a100-80gb/h100/h100"
)
SCRIPT = """import os, pathlib
report = pathlib.Path(__file__).with_name("rank" + os.environ["RANK"])
report.write_text(os.environ["SLURMD_NODENAME"])
"""
# Both nodes are this machine, on which their names do not resolve.
TORCHRUN = f"""#!/bin/bash
exec {sys.executable} -m torch.distributed.run "${{@/#$MASTER_ADDR/127.0.0.1}}"
"""


def test_each_stage_runs_on_its_pool(tmp_path):
    if not can_start_slurm():
        pytest.skip(WHAT_SLURM_NEEDS)
    result = exported(JOB, tmp_path / "export")
    (tmp_path / "train.py").write_text(SCRIPT)
    with two_node_slurm() as slurm:
        (slurm.bin / "torchrun").write_text(TORCHRUN)
        (slurm.bin / "torchrun").chmod(0o755)
        for node, pool in (("n1", "h100"), ("n2", "a100-80gb")):
            features = (f"AvailableFeatures={pool}", f"ActiveFeatures={pool}")
            slurm.call("scontrol", "update", f"NodeName={node}", *features)
        log = tmp_path / "log.txt"
        slurm.call("sbatch", f"--output={log}", result.out / "slurm.sbatch", tmp_path / "train.py")
        wait_until(lambda: not slurm.jobs())
    nodes = [path.read_text() for path in sorted(tmp_path.glob("rank*"))]
    assert nodes == ["n2", "n1", "n1"], log.read_text()
