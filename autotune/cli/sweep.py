"""Search for the fastest recipe with real trials, log them to MLflow, and name the winner.

A list of values is an axis to search, and one value pins it. The same command again resumes.

examples:
  autotune sweep                                  a model that suits this machine's GPUs, or the CPU demo
  autotune sweep cluster=cpu                      the CPU demo: a small model on two ranks
  autotune sweep experiment=smoke                 every technique once, on the CPU
  autotune sweep model=deepseek-v3 model.reduced=true job.expert_imbalance=1.5
  autotune sweep model=HuggingFaceTB/SmolLM2-135M job.seq_len=128 job.global_batch=4 cluster.memory=2GiB
  autotune sweep model=./config.json recipe.tp=1,2 search.trials=20 out=sweeps/mine
  autotune sweep baseline=mine.yaml search.time_s=600 search.history=sweeps
  autotune sweep search.objective=throughput,memory
  autotune sweep model=llama3-8b cluster=h100 cluster.devices=16 ray.address=auto
  autotune sweep model=llama3-70b cluster=h100 cluster.devices=512          on one H100: slices
  autotune sweep model=llama3-70b cluster=h100 cluster.devices=64 trainer=trace    on any CPU
  autotune sweep model=gpt2 trainer.command='python train.py -b {micro_batch} -a {accumulation_steps}' --dry-run
"""

import argparse
import json
import re

from autotune.cli.arguments import INTERRUPTED, add_json, add_overrides
from autotune.schema.errors import AutotuneError, NothingFits
from autotune.schema.result import SweepResult
from autotune.schema.trial import current_trials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="print the first trials and the minutes; run nothing"
    )


def run(arguments: argparse.Namespace) -> int:
    from autotune.inputs.config.request import load_request
    from autotune.tuning.runners.ray.discovery import ray_gpu_node

    request = load_request(
        arguments.overrides,
        config_dir=arguments.config_dir,
        for_sweep=True,
        find_ray_node=ray_gpu_node,
    )

    if arguments.dry_run:
        from autotune.display.terminal.dry_run import print_dry_run

        print_dry_run(request, as_json=arguments.json)
        return 0

    from autotune.display.report.sweep import write_sweep_report
    from autotune.display.terminal.progress import console_observer
    from autotune.display.terminal.sweep import print_summary
    from autotune.tuning.sweep import sweep

    with console_observer(request.problem) as observer:
        result = sweep(request, observer, write_sweep_report)
    if arguments.json:
        print(json.dumps(result.to_json(), indent=2))
    else:
        print_summary(result)
    if result.stop_reason == "interrupted":
        return INTERRUPTED
    if request.search.must_pass and (failed := result.failed):
        lines = (
            f"  trial {each.number}, {result.label(each)}: {each.outcome.status}. {each.outcome.message}"
            for each in failed
        )
        raise AutotuneError(
            "\n".join([f"{len(failed)} of {len(result.trials)} trials failed.", *lines])
        )
    if request.search.must_pass and len(result.trials) < len(
        {(case.model, case.recipe) for case in request.cases}
    ):
        raise AutotuneError(
            f"Only {len(result.trials)} of the cases ran. Raise search.trials or search.time_s."
        )
    if result.best is None:
        raise _no_winner(result)
    return 0


def _no_winner(result: SweepResult) -> AutotuneError:
    others = [trial for trial in current_trials(result.trials) if trial.outcome.status != "oom"]
    if not others and all(trial.outcome.of_host for trial in result.trials) and result.trials:
        return NothingFits(
            f"Every trial ran out of host memory or disk to offload to. {result.trials[0].outcome.message}"
        )
    if not others:
        return NothingFits(
            "Every trial ran out of memory. Raise cluster.memory or cluster.devices, or search low-memory recipes, "
            "such as recipe.zero=3 recipe.recompute=full recipe.offload=activations+parameters."
            + " trainer.command must pass those fields on."
            * result.request.trainer.is_command
        )
    trial = others[-1 if result.stop_reason == "failing" else 0]
    outcome, frames = trial.outcome, re.findall(r'File "(.+)", line (\d+)', trial.outcome.traceback)
    lines = [
        f"No trial finished. Trial {trial.number} ended as {outcome.status}: {outcome.message}"
    ]
    if frames and not outcome.launched:
        lines.append(f"It was raised at {':'.join(frames[-1])}.")
    if outcome.log:
        lines.append(f"Its log is {result.out / outcome.log}.")
    if outcome.status in ("failed", "timeout"):
        lines.append("Once the cause is fixed, the same command tries them again.")
    return AutotuneError("\n".join(lines))
