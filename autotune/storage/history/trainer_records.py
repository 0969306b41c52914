"""Read the runs that transformers' MLflowCallback wrote.

Their params are the model's config and the Trainer's arguments. They lack the device, any adapter,
any sharding that Accelerate's own config turns on, and often the sequence length.
"""

import re
from typing import Any

from autotune.frameworks.transformers.keys import TRANSFORMERS, TRL
from autotune.frameworks.transformers.settings import library_fields, named_fields, recipe_fields
from autotune.inputs.commands.documents import value_at
from autotune.inputs.commands.trainer.from_files import ATTENTION_IN_KEYWORDS, setup_from_files
from autotune.inputs.commands.trainer.stated import Stated
from autotune.inputs.commands.words import UserCommand
from autotune.inputs.config.models import build_model
from autotune.inputs.history.records import Columns, ReadRun, RecordReader, RunRecord
from autotune.inputs.history.trainer import implied_batch, median_step_s, with_summary
from autotune.inputs.huggingface.models import section_of
from autotune.inputs.tables.columns import MODEL_COLUMNS, TASK_COLUMNS
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.errors import BadInput
from autotune.storage.history.mlflow_store import StoredRun, param_value

TELLING_PARAM = "per_device_train_batch_size"
CONFIG_KEY_BY_SIZE = {"layers": "num_hidden_layers", "hidden": "hidden_size", "vocab": "vocab_size"}
# Runs that agree on these params are taken to have one model, which is then built only once.
SHAPE_PARAM = re.compile(
    r"model_type|_name_or_path|(text|vision)_config|[nd]_\w+|num_\w*(layers|heads|experts)\w*"
    r"|\w*(hidden|intermediate|vocab)_size"
)
ADAPTER_COLUMNS = ("adapter", "lora_rank", "lora_targets")
SHARDING_FIELDS = ("zero", "offload", "sharding_backend", "master_weights", "sync_each_batch")
# TRL counts the first of these, and the Trainer the second if include_num_input_tokens_seen is set.
TOKEN_METRICS = ("num_tokens", "num_input_tokens_seen")


def is_trainer_run(run: StoredRun) -> bool:
    """Return whether the Hugging Face Trainer wrote the run."""
    return TELLING_PARAM in run.params


class TrainerRuns:
    """This reads the Trainer's runs in one store."""

    def __init__(self, reader: RecordReader) -> None:
        self._reader = reader
        self._subject = reader.subject
        self._models_by_shape: dict[str, Columns] = {}

    def read(self, run: StoredRun) -> ReadRun:
        """Return the run, with notes on what was assumed. Raise BadInput if it is not all there."""
        params = {name: param_value(text) for name, text in run.params.items()}
        record = RunRecord(has_recipe=True)
        self._add_task(record, params)
        self._add_recipe(record, params, run)
        record.columns |= self._model(params) | _lengths(
            params, run, record.columns["global_batch"]
        )
        record.columns["step_time_s"] = median_step_s(run.clock_of("loss"))
        return with_summary(self._reader.row_of(record), run.metrics, record), record.notes

    def _add_task(self, record: RunRecord, params: dict[str, Any]) -> None:
        """Add the framework, the task and the adapter, of which the params show only hints."""
        subject = self._subject
        is_own = bool(subject.problems) and all(
            problem.framework.model_code == "transformers" for problem in subject.problems
        )
        framework = subject.common(["framework"]) if is_own else {}
        task, adapter = subject.common(TASK_COLUMNS), subject.common(ADAPTER_COLUMNS)
        if "beta" in params and task.get("task", "lm") == "lm":
            raise BadInput("It trains by preference or by reward. Set job.task to its task.")
        if not adapter:
            raise BadInput(
                "MLflow does not say whether it has an adapter, and the rows differ in that. "
                "Predict the rows of one adapter at a time."
            )
        if params.get("quantization_config") and adapter["adapter"] != "qlora":
            raise BadInput("Its model is quantised. Set job.adapter=qlora.")
        record.notes.append(
            f"It does not state its adapter, so job.adapter={adapter['adapter']} is assumed."
        )
        record.columns |= {"framework": "trl" if _is_trl(params) else "transformers"}
        record.columns |= framework | task | adapter

    def _add_recipe(self, record: RunRecord, params: dict[str, Any], run: StoredRun) -> None:
        """Add the recipe, the global batch and the number of devices."""
        command = UserCommand(program="train.py")
        stated = Stated(command, TRL if _is_trl(params) else TRANSFORMERS)
        stated.in_file = params | {"use_peft": record.columns["adapter"] != "none"}
        if not params.get("fsdp"):  # Transformers 4 fills this in regardless.
            stated.in_file.pop("fsdp_config", None)
        setup, _ = setup_from_files(stated, command)
        settings = setup.settings
        assert settings is not None
        record.columns |= recipe_fields(setup) | library_fields(settings) | {"expert_kernel": None}
        record.columns |= named_fields(settings)
        # A model's config leaves its attention out, so only TRL's keywords for the model show it.
        if not value_at(params, ATTENTION_IN_KEYWORDS) and settings.precision != "fp32":
            self._add_unstated_kernel(record)

        device_batch = settings.micro_batch * settings.accumulation_steps
        batch = implied_batch(run.metrics, self._subject, multiple=device_batch)
        if batch is None:
            raise BadInput("It did not finish, so nothing shows its number of devices.")
        record.columns |= {"global_batch": batch, "devices": batch // device_batch}
        if batch > device_batch and settings.library == "none":
            self._add_unstated_sharding(record)

    def _add_unstated_kernel(self, record: RunRecord) -> None:
        baseline = self._subject.baseline
        if baseline and baseline.attention_kernel in NAMED_KERNELS:
            record.columns["attention_kernel"] = baseline.attention_kernel
            record.notes.append("It does not state its attention, so that is the baseline's.")

    def _add_unstated_sharding(self, record: RunRecord) -> None:
        baseline = self._subject.baseline
        if baseline and baseline.zero:
            record.columns |= {field: getattr(baseline, field) for field in SHARDING_FIELDS}
            record.notes.append("It does not state its sharding, so that is the baseline's.")
        else:
            record.notes.append("It does not state its sharding, so it is taken to have none.")

    def _model(self, params: dict[str, Any]) -> Columns:
        """Return the model's columns, or none if the run has no config."""
        if "model_type" not in params:
            return {}
        own = self._subject.common(MODEL_COLUMNS)
        if own and all(own[size] == params.get(key) for size, key in CONFIG_KEY_BY_SIZE.items()):
            return own
        shape = repr([(key, params[key]) for key in sorted(params) if SHAPE_PARAM.fullmatch(key)])
        if shape not in self._models_by_shape:
            # A config ignores the Trainer's arguments that are mixed in with it.
            name = str(params["model_type"])
            model = build_model(section_of(params, name, name)[0])
            self._models_by_shape[shape] = {key: getattr(model, key) for key in MODEL_COLUMNS}
        return self._models_by_shape[shape]


def _is_trl(params: dict[str, Any]) -> bool:
    return "dataset_num_proc" in params or "num_generations" in params


def _lengths(params: dict[str, Any], run: StoredRun, global_batch: int) -> Columns:
    """Return the lengths of the sequences, as far as the run shows them."""
    longest = None
    if _is_trl(params):  # In any other run, max_length is the config's limit on generation.
        longest = params.get("max_length") or params.get("max_seq_length")
    if longest and params.get("packing"):
        return {"seq_len": longest}
    for metric in TOKEN_METRICS:
        if metric in run.metrics and (steps := run.clock_of(metric)[-1][0]):
            mean = max(1, round(run.metrics[metric] / (steps * global_batch)))
            if longest and mean < longest:
                return {"seq_len": longest, "mean_length": mean, "max_length": longest}
            return {"seq_len": mean}
    return {"seq_len": longest}
