"""Keep a trial from saving, resuming, evaluating, pushing to a hub or reporting to a tracker."""

import collections
import math
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .arguments import arguments_among, wrap_post_init
from .mirror import Mirror
from .output_guard import OutputGuard
from .patching import after_import, wrap
from .trial import Trial

TRACKER_VARIABLES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
QUIET_ARGUMENTS = {
    "save_strategy": "no",
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "push_to_hub": False,
    "resume_from_checkpoint": None,
    "enable_jit_checkpoint": False,
    "auto_find_batch_size": False,  # It would answer an OOM by changing the global batch.
}
SAVING_METHODS = ("save_model", "save_state", "_save_checkpoint", "push_to_hub")
UNWANTED_CALLBACK = re.compile(
    r"wandb|swanlab|comet|mlflow|tensorboard|neptune|clearml|trackio|dvclive|kubeflow|dagshub"
    r"|codecarbon|telemetry|earlystopping|^save",
    re.IGNORECASE,
)
# Axolotl acts on these before it makes its TrainingArguments.
AXOLOTL_SWITCHES = ("use_wandb", "use_mlflow", "use_comet", "use_trackio", "use_swanlab")
AXOLOTL_KEYS_TO_DROP = (
    *AXOLOTL_SWITCHES,
    *("wandb_project", "wandb_mode", "comet_project_name", "trackio_project_name"),
    *("mlflow_experiment_name", "mlflow_tracking_uri", "swanlab_project", "hub_model_id"),
    *("resume_from_checkpoint", "auto_resume_from_checkpoints"),
)
SWIFT_PROGRAMS = ("sft.py", "pt.py", "rlhf.py")


def isolate(trial: Trial) -> None:
    """Send all that the command would write or report to the trial's scratch folder, or nowhere."""
    scratch = Path(trial.scratch)
    mirror = Mirror(trial.scratch, trial.output_folders, trial.started_s)
    OutputGuard(mirror).install()
    isolate_trackers(scratch)
    _isolate_trainer(str(scratch / "output"), mirror)
    _isolate_tools(str(scratch / "output"), trial.cache)


def drop_callbacks(trainer: Any) -> None:
    """Remove the callbacks that report to a tracker, save, or need an evaluation."""
    for callback in list(trainer.callback_handler.callbacks):
        if any(UNWANTED_CALLBACK.search(kind.__name__) for kind in type(callback).__mro__):
            trainer.remove_callback(callback)


def isolate_trackers(scratch: Path) -> None:
    """Turn off the experiment trackers, or send what they log to the scratch folder."""
    mlflow_uri = f"sqlite:///{scratch / 'mlflow.db'}"
    os.environ.update(TRACKER_VARIABLES, MLFLOW_TRACKING_URI=mlflow_uri, TRACKIO_DIR=str(scratch))

    def start_wandb(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"mode": "disabled"})

    def open_writer(original: Any, writer: Any, *_: Any, **__: Any) -> None:
        original(writer, str(scratch / "tensorboard"))

    def redirect_mlflow(mlflow: ModuleType) -> None:
        mlflow.set_tracking_uri(mlflow_uri)  # This outranks the script's own variable.
        wrap(mlflow, "set_tracking_uri", lambda original, uri: original(mlflow_uri))

    after_import("wandb", lambda module: wrap(module, "init", start_wandb))
    after_import("mlflow", redirect_mlflow)
    after_import(
        "torch.utils.tensorboard",
        lambda module: wrap(module.SummaryWriter, "__init__", open_writer),
    )


def _isolate_trainer(output_dir: str, mirror: Mirror) -> None:
    def make_quiet(arguments: Any) -> None:
        if arguments.output_dir:
            mirror.protect(arguments.output_dir)
        quiet = {**QUIET_ARGUMENTS, "report_to": [], "output_dir": output_dir}
        if getattr(arguments, "logging_dir", None):
            quiet["logging_dir"] = output_dir
        for name, value in quiet.items():
            if hasattr(arguments, name):
                setattr(arguments, name, value)

    def post_init(original: Any, arguments: Any) -> None:
        make_quiet(arguments)
        original(arguments)
        arguments.eval_strategy = "no"  # Some schedulers are refused if that is set before.

    def init(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        arguments = arguments_among(args, kwargs)
        if arguments:  # The script may have changed them since they were made.
            make_quiet(arguments)
            arguments.eval_strategy = "no"
        original(trainer, *args, **kwargs)
        for name in SAVING_METHODS:
            setattr(trainer, name, lambda *_, **__: None)
        trainer.evaluate = lambda *_, **__: collections.defaultdict(lambda: math.nan)

    wrap_post_init(post_init)
    after_import("transformers.trainer", lambda module: wrap(module.Trainer, "__init__", init))


def _isolate_tools(output_dir: str, cache: str) -> None:
    """Redirect the tools that write to their output folder before they make their Trainer."""

    def validate_axolotl_config(original: Any, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        for key in AXOLOTL_KEYS_TO_DROP:
            cfg.pop(key, None)
        cfg["output_dir"] = output_dir
        if not cfg.get("dataset_prepared_path"):  # It would write to the working folder.
            cfg["dataset_prepared_path"] = cache
        return original(cfg, *args, **kwargs)

    def add_swift_flags(_: ModuleType) -> None:
        program = Path(sys.argv[0])
        if program.name in SWIFT_PROGRAMS and program.parent.name == "cli":
            sys.argv += ["--output_dir", output_dir, "--logging_dir", output_dir]
            sys.argv += ["--report_to", "none", "--push_to_hub", "false"]

    after_import(
        "axolotl.utils.config",
        lambda module: wrap(module, "validate_config", validate_axolotl_config),
    )
    after_import("swift", add_swift_flags)
