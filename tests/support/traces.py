"""What the tests of `trainer=trace` with a command share."""

import shlex
import sys

from pretraining.tracing import PRETRAIN_GPT, TARGETS
from support.exports import install_targets
from support.fake_cuda import guard_cache

TRACED = ["trainer=trace", "cluster=h100", "cluster.devices=1024"]
TOY_FLAGS = shlex.split(
    "--num-layers 4 --hidden-size 512 --num-attention-heads 8 --seq-length 1024 "
    "--max-position-embeddings 1024 --vocab-size 8192 --bf16 --micro-batch-size 4 "
    "--global-batch-size 65536 --train-iters 1000 --lr 1e-4"
)
TOY_GPT = [sys.executable, str(PRETRAIN_GPT), *TOY_FLAGS]


def allow_traces(monkeypatch):
    """Let this Python import the frameworks, and find the fake GPU's library built."""
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", guard_cache())
    install_targets()
    monkeypatch.setenv("PYTHONPATH", str(TARGETS))
