"""The `job` section, with what it leaves to `auto`."""

from collections.abc import Iterator
from typing import Any

from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.lengths import build_lengths
from autotune.inputs.config.typed import build, convert
from autotune.inputs.files import user_path
from autotune.schema.adapters import TARGET_ALIASES
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput, require_positive
from autotune.schema.job import Job
from autotune.schema.lengths import Lengths
from autotune.schema.model import Model

AUTO_SEQ_LEN_ON_CPU = 128
AUTO_SEQ_LEN_ON_GPU = 4096
AUTO_SEQUENCES_PER_DEVICE = (8, 4, 2)
AUTO_MOST_TOKENS = 2**22  # of a step
LARGEST_USUAL_BATCH_TOKENS = 2**24  # Llama 3 405B ended its training at 16M
ALL_TARGETS = ("all", "all-linear")


def build_job(section: dict[str, Any], model: Model, cluster: Cluster) -> tuple[Job, list[str]]:
    """Returns notes for the user too."""
    values, lengths = dict(section), build_lengths(section.get("lengths"))
    if values["seq_len"] == AUTO:
        values["seq_len"] = _usual_seq_len(model, cluster, lengths)
    values["seq_len"] = asked_len = convert("job.seq_len", values["seq_len"], int)
    require_positive("job", seq_len=asked_len)
    if lengths and not convert("job.packing", values.get("packing", False), bool):
        values["seq_len"] = min(asked_len, lengths.max)
    batch_notes = []
    if values["global_batch"] == AUTO:
        values["global_batch"] = batch = _default_batch(values["seq_len"], cluster.devices)
        if batch < cluster.devices:
            batch_notes.append(
                f"job.global_batch is not set, so it is {batch:,}: {batch * values['seq_len'] / 2**20:.3g}M tokens a "
                f"step. That allows at most {batch:,} data-parallel ranks. Set it to your training's."
            )
    if isinstance(values["data"], str):
        values["data"] = str(user_path(values["data"]).absolute())
    values |= {
        "lengths": lengths and lengths.cut_at(asked_len),
        "lora_targets": targets(values.get("lora_targets")),
    }
    job = build(Job, "job", values)
    return job, [*batch_notes, *_notes(job, lengths, asked_len)]


def _default_batch(seq_len: int, devices: int) -> int:
    """A few sequences for each device. On a very large cluster, several devices share one."""
    for per_device in AUTO_SEQUENCES_PER_DEVICE:
        if per_device * devices * seq_len <= AUTO_MOST_TOKENS:
            return per_device * devices
    most = max(1, LARGEST_USUAL_BATCH_TOKENS // seq_len)
    # The data-parallel size must divide both the batch and the devices.
    batch = next(size for size in range(min(most, devices), 0, -1) if devices % size == 0)
    if batch < devices and 4 * batch < most:
        raise BadInput(
            f"job.global_batch must be set: a sequence for each of cluster.devices={devices} would be "
            f"{devices * seq_len / 2**20:.3g}M tokens a step, and no usual batch divides them. Give your training's."
        )
    return batch


def targets(given: Any) -> tuple[str, ...]:
    """The one spelling of `job.lora_targets`."""
    words = given if isinstance(given, list) else str(given or "").replace("+", ",").split(",")
    names = {str(word).strip() for word in words} - {""}
    return (
        ()
        if names <= {*ALL_TARGETS}
        else tuple(sorted({TARGET_ALIASES.get(name, name) for name in names}))
    )


def _usual_seq_len(model: Model, cluster: Cluster, lengths: Lengths | None) -> int:
    if lengths:
        return min(lengths.max, model.learned_positions or lengths.max)
    usual = AUTO_SEQ_LEN_ON_CPU if cluster.platform == "cpu" else AUTO_SEQ_LEN_ON_GPU
    window = None if model.full_attention_layers else model.sliding_window
    return min(usual, model.learned_positions or usual, window or usual)


def _notes(job: Job, lengths: Lengths | None, asked_len: int) -> Iterator[str]:
    if lengths and lengths.max > job.seq_len:
        yield f"job.lengths reaches {lengths.max:,} tokens. Longer sequences are cut to job.seq_len={job.seq_len}."
    if job.seq_len < asked_len:
        yield f"No sequence reaches job.seq_len={asked_len}, so memory is judged on the longest, of {job.seq_len:,}."
    if job.lora_targets and job.adapter == "none":
        yield "job.lora_targets changes nothing without job.adapter."
