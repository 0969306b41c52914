"""Two ratios, each taken in one run on this machine's CPU. Exits 1 if either misses its target.

trials  a whole sweep, start-up included, against one torchrun for each of the same recipes
step    the trainer's plain step against that of transformers' Llama of the same shape

.venv/bin/python scripts/benchmark_speed.py [trials|step]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

TRIALS_TARGET = 5.0
STEP_TARGET = 1.0
SMALL_TRIAL = (
    "model=tiny cluster=cpu model.layers=2 model.hidden=64 model.ffn_hidden=128 model.vocab=512 recipe.pp=1 "
    "job.seq_len=64 job.global_batch=8 trainer.steps=5 search.concurrency=1 "
    "search.tolerance=0 search.prune=false search.repeats=0"  # every recipe runs whole, and once
)
STEP_SHAPES = {
    "tiny, 8 x 128 tokens": "model=tiny job.global_batch=8",
    "SmolLM2-135M, 2 x 128 tokens": "model=smollm2-135m job.global_batch=2",
}


def seconds(work: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    work()
    return time.perf_counter() - start_s


def compare_trials(count: int) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = {
            key: value for key, value in os.environ.items() if key != "MLFLOW_TRACKING_URI"
        }

        def python(words: str) -> None:
            command = [sys.executable, "-m", *words.split()]
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)

        sweep_s = seconds(
            lambda: python(f"autotune sweep {SMALL_TRIAL} search.trials={count} out=out")
        )
        trials = json.loads((folder / "out/result.json").read_text())["trials"]
        assert [trial["status"] for trial in trials] == ["ok"] * count
        run, torchrun_s = json.loads((folder / "out/best.json").read_text()), 0.0
        launch = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m autotune.trainers"
        for trial in trials:
            (folder / "run.json").write_text(json.dumps(run | {"recipe": trial["recipe"]}))
            torchrun_s += seconds(lambda: python(f"{launch} run.json"))
    print(
        f"{count} trials: {60 * count / sweep_s:.1f} a minute in a sweep, {60 * count / torchrun_s:.1f} with torchrun: "
        f"{torchrun_s / sweep_s:.2f}x (target: at least {TRIALS_TARGET:g}x)"
    )
    return torchrun_s / sweep_s >= TRIALS_TARGET


def compare_step(name: str, words: str, pairs: int) -> bool:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from autotune.inputs.config.request import load_request
    from autotune.schema.recipe import Recipe
    from autotune.schema.run import FileRendezvous, Rank
    from autotune.trainers.device import claim_device
    from autotune.trainers.group import process_group
    from autotune.trainers.training import Training

    request = load_request(f"cluster=cpu cluster.devices=1 {words}".split())
    model, job, device = request.problem.model, request.problem.job, claim_device("cpu", 0)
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
    adamw = torch.optim.AdamW(llama.parameters(), lr=job.learning_rate, fused=True)

    def llama_step(batch: torch.Tensor) -> None:
        llama(input_ids=batch[:, :-1], labels=batch[:, :-1]).loss.backward()
        torch.nn.utils.clip_grad_norm_(llama.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()

    with (
        tempfile.TemporaryDirectory() as folder,
        process_group(Rank(index=0, rendezvous=FileRendezvous(path=f"{folder}/store")), 1, device),
    ):
        training = Training(request.run(Recipe(micro_batch=job.global_batch)), device)
        training.materialize()
        batch = training.batch(1)
        steps = {"ours": lambda: training.step(batch), "theirs": lambda: llama_step(batch)}
        ratios = []
        for pair in range(
            2 + pairs
        ):  # two of warm-up; the order alternates, so that drift favours neither
            times_s = {side: seconds(steps[side]) for side in sorted(steps, reverse=pair % 2 == 1)}
            ratios.append(times_s["theirs"] / times_s["ours"])
    lower, median, upper = statistics.quantiles(ratios[2:])
    print(
        f"{name}: {median:.3f}x the speed of transformers, quartiles {lower:.3f} to {upper:.3f} over {pairs} pairs "
        f"(target: at least {STEP_TARGET:g}x)"
    )
    return median >= STEP_TARGET


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="?", choices=["trials", "step"])
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--pairs", type=int, default=30)
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    met = []
    if arguments.only != "step":
        met.append(compare_trials(arguments.trials))
    if arguments.only != "trials":
        met += [compare_step(name, words, arguments.pairs) for name, words in STEP_SHAPES.items()]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
