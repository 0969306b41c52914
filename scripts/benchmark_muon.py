"""Time Muon's step on two CPU ranks, balanced and not, and set the prior beside Canzona's figures.

.venv/bin/python scripts/benchmark_muon.py
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from benchmark_common import new_parser, print_header, print_row

from autotune.inputs.config.request import load_request
from autotune.planning.explain import Explanation, explain
from autotune.schema.run import FileRendezvous, Rank, Run

RANKS = 2
STEPS = 9
ON_CPUS = (
    f"model=llama3-8b model.reduced=true cluster=cpu cluster.devices={RANKS} cluster.memory=2GiB "
    "model.layers=2 model.hidden=256 model.head_dim=32 model.ffn_hidden=896 model.vocab=512 "
    "job.seq_len=16 job.global_batch=2 recipe.precision=fp32"
)
# The abstract of arXiv 2602.06079 names the model and the count of GPUs. The rest is assumed.
CANZONA_GAINS = "5.8x", "1.57x"
CANZONA = "model=qwen3-32b cluster=h100 cluster.devices=256 job.seq_len=4096"
MEGATRON = f"{CANZONA} framework=megatron job.global_batch=32 recipe.tp=8"
FSDP = f"{CANZONA} job.global_batch=256 recipe.zero=3 recipe.recompute=selective"
# The words of the unbalanced recipe, and of the balanced one.
COMPARISONS = {
    "Megatron, `tp=8`, every rank steps every matrix": (
        f"{MEGATRON} recipe.zero=0",
        f"{MEGATRON} recipe.zero=1",
    ),
    "Megatron, `tp=8`, matrices dealt by size": (f"{MEGATRON} recipe.zero=1",) * 2,
    "Built-in trainer, `zero=3`": (FSDP, FSDP),
}


def muon_words(words: str, balanced: bool) -> list[str]:
    """Return the arguments of one recipe with Muon."""
    muon = f"recipe.optimizer=muon recipe.balanced_muon={str(balanced).lower()}"
    return f"{words} recipe.micro_batch=1 {muon}".split()


def optimizer_step_s(run: Run, rank: Rank) -> tuple[float, float]:
    """Return the median wall time and CPU time of this rank's optimizer step."""
    import torch
    import torch.distributed as dist

    from autotune.trainers.group import process_group
    from autotune.trainers.training import Training

    torch.set_num_threads(1)
    device, wall_s, cpu_s = torch.device("cpu"), [], []
    with process_group(rank, RANKS, device):
        training = Training(run, device)
        training.materialize()
        for number in range(1, STEPS + 1):
            training.forward_backward(training.batch(number))
            dist.barrier()
            wall_start_s, cpu_start_s = time.perf_counter(), time.process_time()
            training._optimizer.step_if(lambda _: True)
            wall_s.append(time.perf_counter() - wall_start_s)
            cpu_s.append(time.process_time() - cpu_start_s)
        del training
    return statistics.median(wall_s), statistics.median(cpu_s)


def slowest_rank_s(pool: ProcessPoolExecutor, words: list[str]) -> tuple[float, float, float]:
    """Return the slower rank's wall time and CPU time, and the predicted time."""
    request = load_request(words)
    explanation = explain(request)
    with tempfile.TemporaryDirectory() as folder:
        store = FileRendezvous(path=f"{folder}/store")
        ranks = [Rank(index=index, device_index=index, rendezvous=store) for index in range(RANKS)]
        runs = [request.run(explanation.estimate.recipe)] * RANKS
        wall_s, cpu_s = map(max, zip(*pool.map(optimizer_step_s, runs, ranks), strict=True))
    return wall_s, cpu_s, explanation.account.time_s["optimizer"]


def print_measured_gains() -> None:
    """Print how many times as fast the balanced step is, under each ZeRO stage."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    print_header("`zero`", "Gain in wall time", "Gain in CPU time", "Predicted gain")
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        for zero in (0, 1, 3):
            words = f"{ON_CPUS} recipe.zero={zero}"
            before = slowest_rank_s(pool, muon_words(words, balanced=False))
            after = slowest_rank_s(pool, muon_words(words, balanced=True))
            print_row(zero, *(f"{old / new:.2f}x" for old, new in zip(before, after, strict=True)))


def print_predicted_gains() -> None:
    """Print the prior's gains for Qwen3 32B on 256 H100s, under Canzona's published ones."""

    def times_s(explanation: Explanation) -> tuple[float, float]:
        return explanation.account.time_s["optimizer"], sum(explanation.account.time_s.values())

    print_header("Baseline", "Optimizer's step", "Whole step")
    print_row("Canzona, as published", *CANZONA_GAINS)
    for name, (unbalanced, balanced) in COMPARISONS.items():
        before = times_s(explain(load_request(muon_words(unbalanced, balanced=False))))
        after = times_s(explain(load_request(muon_words(balanced, balanced=True))))
        print_row(name, *(f"{old / new:.2f}x" for old, new in zip(before, after, strict=True)))


if __name__ == "__main__":
    new_parser(__doc__).parse_args()
    print_measured_gains()
    print()
    print_predicted_gains()
