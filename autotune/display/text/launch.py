"""List the commands that take a sweep's winner to its real run."""

from autotune.display.text.paths import shown_path
from autotune.frameworks import TARGET_NAMES
from autotune.frameworks.launch import LAUNCH
from autotune.schema.plugin import config_dir_of
from autotune.schema.result import SweepResult
from autotune.schema.sweep_files import BEST_RUN, TUNED
from autotune.schema.template import Template
from autotune.schema.trial import Trial

NextCommand = tuple[str, str]
"""What a command is for, and the command."""

LONGER_RUN_STEPS = 100
# The placeholders of a launcher's template whose values suit a trial, but not a real run.
TRIAL_ONLY_FIELDS = {"steps": "number of steps", "scratch": "scratch folder"}


def launch_commands(
    result: SweepResult, best: Trial, *, autotune: str = "autotune", torchrun: str = "torchrun"
) -> list[NextCommand]:
    """Return the commands that run or export the winner, with the programs named as given."""
    if result.request.is_native:
        return _native_commands(result, best, autotune, torchrun)
    if result.request.trainer.capabilities.edits_command:
        script = result.out / TUNED / LAUNCH
        return [("train with the winner's settings", f"bash {shown_path(script)}")]
    out = shown_path(result.out)
    target = result.problem.framework.target
    commands = []
    if best.outcome.launched:
        commands.append((_own_command_purpose(result, best), best.outcome.launched.command))
    if target:
        commands.append((f"write its launch script for {target}", f"{autotune} export {out}"))
    return commands or [("show each of its settings", f"{autotune} explain {out} --json")]


def config_dir_flag(result: SweepResult) -> str:
    """Return the end of a command that runs the sweep's plug-ins again, if any is from a file."""
    config_dir = config_dir_of(result.problem.plugins)
    return f" --config-dir {shown_path(config_dir)}" if config_dir else ""


def _own_command_purpose(result: SweepResult, best: Trial) -> str:
    template = result.request.trainer.command
    fields = Template(template).fields if template else set()
    to_change = [name for field, name in TRIAL_ONLY_FIELDS.items() if field in fields]
    purpose = f"the winner, as trial {best.number} ran it"
    if to_change:
        purpose += f"; change its {' and '.join(to_change)} first"
    return purpose


def _native_commands(
    result: SweepResult, best: Trial, autotune: str, torchrun: str
) -> list[NextCommand]:
    out = shown_path(result.out)
    if best.outcome.is_full:
        train_purpose = "train the winner for longer"
    else:
        train_purpose = "measure the winner, on the whole cluster"
    *others, last = (name for name in TARGET_NAMES if name != result.problem.framework.target)
    export_purpose = "write its launch script"
    if best.recipe.technique is None:  # No other framework runs a plug-in.
        export_purpose += f"; --to {', '.join(others)} or {last}"
    train = f"{autotune} train {out} trainer.steps={LONGER_RUN_STEPS}"
    commands = [(train_purpose, train + config_dir_flag(result))]
    if not result.problem.cluster.pools:  # Only the export puts each rank on its pool.
        commands.append(_torchrun_command(result, torchrun))
    return [*commands, (export_purpose, f"{autotune} export {out}")]


def _torchrun_command(result: SweepResult, torchrun: str) -> NextCommand:
    cluster = result.problem.cluster
    if cluster.nodes > 1:
        purpose = "train it without Ray, on every node"
        rendezvous = f"--nnodes {cluster.nodes} --rdzv-backend c10d --rdzv-endpoint HOST:29400"
    else:
        purpose = "train it without Ray"
        rendezvous = "--standalone"
    run_file = shown_path(result.out / BEST_RUN)
    command = (
        f"{torchrun} {rendezvous} --nproc-per-node {cluster.devices_on_a_node} "
        f"-m autotune.trainers {run_file} --steps {LONGER_RUN_STEPS}"
    )
    if result.best:
        command = " ".join([command, *result.request.run(result.best.recipe).naming_words])
    return purpose, command
