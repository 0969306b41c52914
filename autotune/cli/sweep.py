"""Search for the fastest recipe with real trials, log them to MLflow, and name the winner.

Put your own training command after --, and it is tuned with no edit and no other setting.
A list of values is an axis to search, and one value pins it. The same command again resumes.

examples:
  autotune sweep -- trl sft --config sft.yaml
  autotune sweep recipe.extra.packing=false,true -- accelerate launch train.py
  autotune sweep recipe.extra.workers=0,4 -- torchrun --nproc-per-node 2 loop.py --workers 0
  autotune sweep launcher=slurm launcher.partition=gpu cluster.devices=64 search.gpu_hours=200 \\
      -- torchrun pretrain_gpt.py --num-layers 48 ...
  autotune sweep                        a model that suits this machine's GPUs, or the CPU demo
  autotune sweep cluster=cpu            the CPU demo: a small model on two ranks
  autotune sweep experiment=smoke       every technique once, on the CPU
  autotune sweep model=deepseek-v3 model.reduced=true job.expert_imbalance=1.5
  autotune sweep model=HuggingFaceTB/SmolLM2-135M job.seq_len=128 job.global_batch=4 \\
      cluster.memory=2GiB
  autotune sweep model=./config.json recipe.tp=1,2 search.trials=20 out=sweeps/mine
  autotune sweep baseline=mine.yaml search.time_s=600 search.history=sweeps
  autotune sweep search.objective=throughput,memory
  autotune sweep model=llama3-8b cluster=h100 cluster.devices=16 ray.address=auto
  autotune sweep model=llama3-70b cluster=h100 cluster.devices=512          on one H100: slices
  autotune sweep model=llama3-70b cluster=h100 cluster.devices=64 trainer=trace    on any CPU
  autotune sweep model=gpt2 --dry-run \\
      trainer.command='python train.py -b {micro_batch} -a {accumulation_steps}'
"""

import argparse
import re
import time

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import INTERRUPTED, print_json
from autotune.schema.errors import AutotuneError, NothingFits
from autotune.schema.request import Request
from autotune.schema.result import SweepResult
from autotune.schema.trial import Trial, current_trials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="print the first trials and their cost; run nothing"
    )


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.terminal.progress import ConsoleObserver
    from autotune.tuning.command_request import load_sweep_request

    started_s = time.monotonic()
    request = load_sweep_request(
        arguments.overrides,
        arguments.command,
        arguments.config_dir,
        ConsoleObserver(every_step=False),
        may_run=not arguments.dry_run,
    )
    if arguments.dry_run:
        _dry_run(request, as_json=arguments.json)
        return 0
    result = _sweep(request, started_s, as_json=arguments.json)
    if result.stop_reason == "interrupted":
        return INTERRUPTED
    if request.search.must_pass:
        _check_all_passed(request, result)
    # With gate.train_rejected, a trial may finish and still have no claim to win.
    if result.best is None and not result.set_apart:
        raise no_winner_error(result)
    return 0


def _dry_run(request: Request, *, as_json: bool) -> None:
    from autotune.display.terminal.dry_run import print_dry_run
    from autotune.display.terminal.progress import console_observer
    from autotune.tuning.dry_run import dry_run

    with console_observer(request.problem) as observer:
        result = dry_run(request, observer)
    if as_json:
        print_json(result.to_json())
    else:
        print_dry_run(request, result)


def _sweep(request: Request, started_s: float, *, as_json: bool) -> SweepResult:
    from autotune.display.report.sweep import write_sweep_report
    from autotune.display.terminal.progress import console_observer
    from autotune.display.terminal.sweep import print_summary
    from autotune.tuning.sweep import sweep

    with console_observer(request.problem) as observer:
        result = sweep(request, observer, write_sweep_report, started_s)
    if as_json:
        print_json(result.to_json())
    else:
        print_summary(result)
    return result


def _check_all_passed(request: Request, result: SweepResult) -> None:
    """Raise AutotuneError if a trial failed, or if one of the cases did not run."""
    from autotune.display.text.recipes import trial_name

    if result.failed:
        lines = [f"{len(result.failed)} of {len(result.trials)} trials failed."]
        for trial in result.failed:
            ending = f"{trial.outcome.status}. {trial.outcome.message}"
            lines.append(f"  trial {trial.number}, {trial_name(result, trial)}: {ending}")
        raise AutotuneError("\n".join(lines))
    distinct_cases = {(case.model, case.recipe) for case in request.cases}
    if len(result.trials) < len(distinct_cases):
        raise AutotuneError(
            f"Only {len(result.trials)} of the cases ran. Raise search.trials or search.time_s."
        )


def no_winner_error(result: SweepResult, retry: str = "the same command") -> AutotuneError:
    """Return why no trial finished. `retry` is what runs the failed ones again."""
    not_oom = [trial for trial in current_trials(result.trials) if trial.outcome.status != "oom"]
    if not not_oom:
        return NothingFits(_explain_all_out_of_memory(result))
    # If one error stopped the sweep by coming again and again, the last trial has it.
    trial = not_oom[-1] if result.stop_reason == "failing" else not_oom[0]
    return AutotuneError(_explain_failure(result, trial, retry))


def _explain_all_out_of_memory(result: SweepResult) -> str:
    if result.trials and all(trial.outcome.of_host for trial in result.trials):
        first_message = result.trials[0].outcome.message
        return f"Every trial ran out of host memory or disk to offload to. {first_message}"
    capabilities = result.request.trainer.capabilities
    if result.trials and capabilities.edits_command and not capabilities.runs_whole_job:
        subject = "Your command does not fit" if len(result.trials) == 1 else "Nothing tried fits"
        return (
            f"{subject}. {result.trials[0].outcome.message} Raise search.trials to try other "
            "recipes, or cluster.devices, or search recipe.recompute=full, recipe.tp or recipe.pp."
        )
    if capabilities.edits_command:
        return (
            "Every trial ran out of memory. Shorten the sequences, train an adapter, load the "
            "model in 16 or 4 bits, use more devices, or search an 8-bit optimizer with "
            "recipe.extra.optim=paged_adamw_8bit."
        )
    message = (
        "Every trial ran out of memory. Raise cluster.memory or cluster.devices, "
        "or search low-memory recipes, such as "
        "recipe.zero=3 recipe.recompute=full recipe.offload=activations+parameters."
    )
    if result.request.trainer.capabilities.runs_own_command:
        message += " trainer.command must pass those fields on."
    return message


def _explain_failure(result: SweepResult, trial: Trial, retry: str) -> str:
    from autotune.display.text.paths import shown_path

    outcome = trial.outcome
    lines = [
        f"No trial finished. Trial {trial.number} ended as {outcome.status}: {outcome.message}"
    ]
    frames = re.findall(r'File "(.+)", line (\d+)', outcome.traceback)
    if frames and not outcome.launched:
        path, line = frames[-1]
        lines.append(f"It was raised at {path}:{line}.")
    if outcome.log:
        lines.append(f"Its log is {shown_path(result.out / outcome.log)}.")
    if outcome.status in ("failed", "timeout"):
        lines.append(f"Once the cause is fixed, {retry} tries them again.")
    return "\n".join(lines)
