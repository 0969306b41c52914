"""Measure two ratios of speed on this machine's CPU.

    .venv/bin/python scripts/benchmark_speed.py [trials|step]

trials  a whole sweep, start-up included, against one torchrun for each of the same recipes
step    the trainer's simplest step against that of transformers' Llama of the same shape

Exits with 1 if the first is under 5, or the second under 1.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from benchmark_common import new_parser

if TYPE_CHECKING:
    import torch

    from autotune.schema.problem import Problem

MIN_TRIALS_RATIO = 5.0
MIN_STEP_RATIO = 1.0
WARMUP_PAIRS = 2
SMALL_TRIAL = (
    "model=tiny cluster=cpu model.layers=2 model.hidden=64 model.ffn_hidden=128 model.vocab=512 "
    "recipe.pp=1 job.seq_len=64 job.global_batch=8 trainer.steps=5 search.concurrency=1 "
    "search.tolerance=0 search.prune=false search.repeats=0"  # every recipe runs whole, and once
)
TORCHRUN = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
STEP_SHAPES = {
    "tiny, 8 x 128 tokens": "model=tiny job.global_batch=8",
    "SmolLM2-135M, 2 x 128 tokens": "model=smollm2-135m job.global_batch=2",
}


def duration_s(work: Callable[..., object], *arguments: object) -> float:
    """Call a function, and return how long it took."""
    start_s = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start_s


def run_module(words: str, folder: Path) -> None:
    """Run `python -m` with these words in a folder, away from the user's MLflow server."""
    environment = {key: value for key, value in os.environ.items() if key != "MLFLOW_TRACKING_URI"}
    command = [sys.executable, "-m", *words.split()]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)


def compare_trials(count: int) -> float:
    """Print and return how many times as fast a sweep is as one torchrun for each trial."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sweep = f"autotune sweep {SMALL_TRIAL} search.trials={count} out=out"
        sweep_s = duration_s(run_module, sweep, folder)
        trials = json.loads((folder / "out/result.json").read_text())["trials"]
        assert [trial["status"] for trial in trials] == ["ok"] * count
        run = json.loads((folder / "out/best.json").read_text())
        launch = f"{TORCHRUN} -m autotune.trainers run.json"
        torchrun_s = 0.0
        for trial in trials:
            (folder / "run.json").write_text(json.dumps(run | {"recipe": trial["recipe"]}))
            torchrun_s += duration_s(run_module, launch, folder)
    print(
        f"{count} trials: {60 * count / sweep_s:.1f} a minute in a sweep, "
        f"{60 * count / torchrun_s:.1f} with torchrun: {torchrun_s / sweep_s:.2f}x"
    )
    return torchrun_s / sweep_s


def transformers_step(problem: "Problem") -> Callable[["torch.Tensor"], None]:
    """Build transformers' Llama in the problem's shape, and return its training step."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    model = problem.model
    llama = LlamaForCausalLM(
        LlamaConfig(
            num_hidden_layers=model.layers,
            hidden_size=model.hidden,
            num_attention_heads=model.heads,
            num_key_value_heads=model.kv_heads,
            intermediate_size=model.ffn_hidden,
            vocab_size=model.vocab,
            tie_word_embeddings=model.tied_embeddings,
            use_cache=False,
            attn_implementation="sdpa",
        )
    )
    assert llama.num_parameters() == model.parameters
    adamw = torch.optim.AdamW(llama.parameters(), lr=problem.job.learning_rate, fused=True)

    def step(batch: torch.Tensor) -> None:
        llama(input_ids=batch[:, :-1], labels=batch[:, :-1]).loss.backward()
        torch.nn.utils.clip_grad_norm_(llama.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()

    return step


def compare_step(name: str, words: str, pairs: int) -> float:
    """Print and return how many times as fast the trainer's step is as that of transformers."""
    from autotune.inputs.config.request import load_request
    from autotune.schema.recipe import Recipe
    from autotune.schema.run import FileRendezvous, Rank
    from autotune.trainers.device import claim_device
    from autotune.trainers.group import process_group
    from autotune.trainers.training import Training

    request = load_request(f"cluster=cpu cluster.devices=1 {words}".split())
    device = claim_device("cpu", 0)
    their_step = transformers_step(request.problem)
    ratios = []
    with (
        tempfile.TemporaryDirectory() as folder,
        process_group(Rank(index=0, rendezvous=FileRendezvous(path=f"{folder}/store")), 1, device),
    ):
        recipe = Recipe(micro_batch=request.problem.job.global_batch)
        training = Training(request.run(recipe), device)
        training.materialize()
        batch = training.batch(1)
        steps = {"ours": training.step, "theirs": their_step}
        for pair in range(WARMUP_PAIRS + pairs):
            # The order alternates, so that drift favours neither.
            order = sorted(steps, reverse=pair % 2 == 1)
            times_s = {side: duration_s(steps[side], batch) for side in order}
            ratios.append(times_s["theirs"] / times_s["ours"])
    lower, median, upper = statistics.quantiles(ratios[WARMUP_PAIRS:])
    print(
        f"{name}: {median:.3f}x the speed of transformers, "
        f"quartiles {lower:.3f} to {upper:.3f} over {pairs} pairs"
    )
    return median


def main() -> int:
    """Print the ratios, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("only", nargs="?", choices=["trials", "step"])
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--pairs", type=int, default=30, help="of steps, one on each side")
    arguments = parser.parse_args()

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    fast_enough = []
    if arguments.only != "step":
        fast_enough.append(compare_trials(arguments.trials) >= MIN_TRIALS_RATIO)
    if arguments.only != "trials":
        for name, words in STEP_SHAPES.items():
            fast_enough.append(compare_step(name, words, arguments.pairs) >= MIN_STEP_RATIO)
    return 0 if all(fast_enough) else 1


if __name__ == "__main__":
    sys.exit(main())
