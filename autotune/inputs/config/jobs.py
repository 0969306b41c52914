"""Read the `job` section, and choose the values that it leaves to `auto`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.job_dataset import column_names, dataset_of, with_dataset
from autotune.inputs.config.lengths import build_lengths
from autotune.inputs.config.typed import build, convert
from autotune.inputs.datasets.formats import format_by_name
from autotune.inputs.files import absolute_path
from autotune.schema.adapters import DEFAULT_TARGETS, TARGET_ALIASES
from autotune.schema.cluster import Cluster
from autotune.schema.dataset import DatasetLengths
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.job import Job
from autotune.schema.lengths import Lengths
from autotune.schema.model import Model
from autotune.schema.tasks import TASKS, TaskName, default_task
from autotune.schema.units import format_bytes

DEFAULT_SEQ_LEN_ON_CPU = 128
DEFAULT_SEQ_LEN_ON_GPU = 4096
# The default batch has the first of these that keeps a step within DEFAULT_MAX_BATCH_TOKENS.
DEFAULT_SEQUENCES_PER_DEVICE = (8, 4, 2)
DEFAULT_MAX_BATCH_TOKENS = 2**22
LARGEST_PLAUSIBLE_BATCH_TOKENS = 2**24  # Llama 3 405B ended its training at 16M
ALL_TARGETS = frozenset({"all", "all-linear"})


class BuiltJob(NamedTuple):
    """This is a job, with what was read from its dataset and notes for the user."""

    job: Job
    dataset: DatasetLengths | None
    notes: list[str]


def build_job(section: dict[str, Any], model: Model, cluster: Cluster) -> BuiltJob:
    """Return the job that the section describes."""
    values = dict(section)
    if values.get("task", AUTO) == AUTO:
        architecture = model.profiled.architecture if model.profiled else None
        values["task"] = default_task(model.kind, architecture)
    values["task"] = convert("job.task", values["task"], TaskName)
    dataset = dataset_of(values, model, values["task"])
    if values.get("packing") == AUTO:
        values["packing"] = dataset is not None and values["task"] in ("lm", "mlm")
    if dataset:
        values, length_notes = with_dataset(values, dataset, model)
    else:
        values, length_notes = _with_lengths(values, model, cluster)
    values["dataset_columns"] = column_names(values.get("dataset_columns"))

    notes = []
    seq_len = values["seq_len"]
    if values["global_batch"] == AUTO:
        batch = _default_batch(seq_len, cluster.devices)
        values["global_batch"] = batch
        if batch < cluster.devices:
            notes.append(
                f"job.global_batch is not set, so it is {batch:,}: {batch * seq_len / 2**20:.3g}M "
                f"tokens a step. That allows at most {batch:,} data-parallel ranks. "
                "Set it to your training's."
            )

    if isinstance(values["data"], str):
        values["data"] = absolute_path(values["data"])
    values["lora_targets"] = parse_lora_targets(values.get("lora_targets"))
    job = build(Job, "job", values)
    notes += [*length_notes, *_notes(job), *_vllm_notes(job, model, cluster)]
    return BuiltJob(job, dataset, notes)


def _with_lengths(
    section: dict[str, Any], model: Model, cluster: Cluster
) -> tuple[dict[str, Any], list[str]]:
    """Return the section with `seq_len` and `lengths` read and made to agree, and notes."""
    lengths = build_lengths(section.get("lengths"))
    asked = section["seq_len"]
    if asked == AUTO:
        asked = _default_seq_len(model, cluster, lengths)
    seq_len = convert("job.seq_len", asked, int)
    require_positive("job", seq_len=seq_len)
    if lengths is None:
        return section | {"seq_len": seq_len}, []

    notes = []
    if lengths.max > seq_len:
        notes.append(
            f"job.lengths reaches {lengths.max:,} tokens. "
            f"Longer sequences are cut to job.seq_len={seq_len}."
        )
    if lengths.max < seq_len and not convert("job.packing", section.get("packing", False), bool):
        notes.append(
            f"No sequence reaches job.seq_len={seq_len}, "
            f"so memory is judged on the longest, of {lengths.max:,}."
        )
        seq_len = lengths.max
    return section | {"seq_len": seq_len, "lengths": lengths.cut_at(seq_len)}, notes


def parse_lora_targets(given: Any) -> tuple[str, ...]:
    """Return `job.lora_targets` in its standard form, in which () stands for all of them."""
    words = given if isinstance(given, list) else str(given or "").replace("+", ",").split(",")
    names = {str(word).strip() for word in words} - {""}
    if names <= ALL_TARGETS:
        return ()
    aliases = TARGET_ALIASES | dict.fromkeys(ALL_TARGETS, DEFAULT_TARGETS)
    return tuple(sorted({aliases.get(name, name) for name in names}))


def _default_seq_len(model: Model, cluster: Cluster, lengths: Lengths | None) -> int:
    if lengths:
        seq_len = lengths.max
    elif model.profiled and model.profiled.seq_len:
        return model.profiled.seq_len
    else:
        seq_len = DEFAULT_SEQ_LEN_ON_CPU if cluster.platform == "cpu" else DEFAULT_SEQ_LEN_ON_GPU
        if model.sliding_window and not model.full_attention_layers:
            seq_len = min(seq_len, model.sliding_window)
    if model.learned_positions:
        seq_len = min(seq_len, model.learned_positions)
    return seq_len


def _default_batch(seq_len: int, devices: int) -> int:
    """Return a few sequences for each device. On a very large cluster, devices share one."""
    for per_device in DEFAULT_SEQUENCES_PER_DEVICE:
        if per_device * devices * seq_len <= DEFAULT_MAX_BATCH_TOKENS:
            return per_device * devices
    max_batch = max(1, LARGEST_PLAUSIBLE_BATCH_TOKENS // seq_len)
    # The data-parallel size must divide both the batch and the devices.
    batch = next(size for size in range(min(max_batch, devices), 0, -1) if devices % size == 0)
    if batch < devices and 4 * batch < max_batch:
        raise BadInput(
            f"job.global_batch must be set: a sequence for each of cluster.devices={devices} "
            f"would be {devices * seq_len / 2**20:.3g}M tokens a step, and no default batch "
            "divides them. Give your training's."
        )
    return batch


def _notes(job: Job) -> Iterator[str]:
    if job.data and not job.dataset and format_by_name(Path(job.data)):
        yield (
            "job.data is only raw text for the built-in trainers' trials. To plan for the lengths "
            f"of its examples, use job.dataset={Path(job.data).name}."
        )
    if job.dataset_columns and not job.dataset:
        yield "job.dataset_columns changes nothing without job.dataset."
    if job.lora_targets and job.adapter == "none":
        yield "job.lora_targets changes nothing without job.adapter."
    for name, task in TASKS.items():
        for setting in task.settings:
            if name != job.task and getattr(job, setting) != getattr(Job, setting):
                yield f"job.{setting} changes nothing without job.task={name}."


def _vllm_notes(job: Job, model: Model, cluster: Cluster) -> Iterator[str]:
    if job.task != "grpo" or not job.vllm_share:
        return
    share_bytes = job.vllm_share * cluster.memory_bytes
    weights_bytes = 2 * model.parameters / job.vllm_tp
    if share_bytes <= weights_bytes:
        yield (
            f"job.vllm_share={job.vllm_share:g} is {format_bytes(share_bytes)}, which cannot hold "
            f"vLLM's {format_bytes(weights_bytes)} of weights. The estimate gives it the least "
            "that it needs. Raise job.vllm_share or job.vllm_tp."
        )
