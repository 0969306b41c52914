"""Put a crash into words: what its log measured, its cause, and what to do about it."""

from collections.abc import Iterator

from autotune.display.text.fixes import edits_in_words, fix_lines, fix_sentence
from autotune.display.text.lines import Line
from autotune.inputs.logs.allocator_message import DeviceMemory
from autotune.inputs.logs.crash import Crash
from autotune.planning.diagnosis import Diagnosis
from autotune.planning.estimate import Estimate
from autotune.planning.explain import Explanation
from autotune.planning.smallest_edit import Fixes
from autotune.schema.units import counted, format_bytes

PHASE_PHRASES = {
    "loading": " while the model was loading",
    "forward": " in the forward pass",
    "loss": " in the loss",
    "backward": " in the backward pass",
    "optimizer": " in the optimizer",
    "evaluation": " in evaluation",
    "saving": " while a checkpoint was saved",
}
TENSOR_PHRASES = {"embedding": "the embedding, or its gradient or optimizer state"}
# Below the first factor, the prediction is as good as right. Above the second, it is suspect.
NOTABLE_CORRECTION = 1.02
SUSPECT_CORRECTION = 1.3


def measured_parts(memory: DeviceMemory) -> dict[str, float]:
    """Return the parts of the GPU's capacity at the crash, by their names."""
    return {
        "allocated": memory.allocated_bytes,
        "unused cache": memory.unused_bytes,
        "outside torch": memory.outside_torch_bytes,
        "other process": memory.other_processes_bytes,
        "free": memory.free_bytes,
    }


def crash_lines(diagnosis: Diagnosis) -> Iterator[Line]:
    """Yield what failed, and when."""
    crash, tensor = diagnosis.crash, diagnosis.tensor
    when = PHASE_PHRASES.get(crash.phase or "", "")
    if crash.kind != "allocator":
        yield "Crash", f"the run ended{when} with {crash.line!r}"
        return
    size = "memory" if crash.requested_bytes is None else format_bytes(crash.requested_bytes)
    gpu = "" if crash.memory is None or crash.memory.gpu is None else f" on GPU {crash.memory.gpu}"
    yield "Crash", f"torch could not allocate {size}{gpu}{when}"
    if tensor:
        name = TENSOR_PHRASES.get(tensor.name, f"the {tensor.name}")
        shape = " x ".join(f"{length:,}" for length in tensor.shape)
        yield "", f"that is the size of {name}: {shape} x {tensor.element_bytes} bytes"
    if crash.messages > 1:
        yield "", f"of {crash.messages} such errors, this is the last on the GPU that needed most"
    if crash.has_later_steps:
        yield (
            "",
            "training steps follow it in the log. Unless they were only printed late, the run "
            "caught this error or was restarted, and did not end of it",
        )
    if crash.memory is None:
        yield "", "its message is cut short, and does not say what the GPU held"


def measured_remarks(memory: DeviceMemory) -> Iterator[Line]:
    """Yield what the bars of the measured memory do not show."""
    if memory.private_pool_bytes:
        size = format_bytes(memory.private_pool_bytes)
        yield "", f"{size} of what was allocated is in private pools, such as CUDA graphs'"
    if memory.are_others_inferred:
        yield (
            "",
            "the other processes are inferred from memory that the log does not account for. "
            "A library in your own process, such as vLLM or NCCL, could hold it too",
        )


def answer_lines(explanation: Explanation) -> list[Line]:
    """Return the cause of any crash, any edits, and last the sentence that says what to do."""
    diagnosis, fixes = explanation.diagnosis, explanation.fixes
    if diagnosis is None:
        if fixes is None:
            return []
        return [*fix_lines(fixes), ("Fix", f"To fit safely, {fix_sentence(fixes)}")]
    fixes = fixes or Fixes()
    return [
        *_disagreement_lines(diagnosis),
        ("Cause", _cause(diagnosis)),
        *fix_lines(fixes),
        ("Fix", _advice(diagnosis, explanation.estimate, fixes)),
    ]


def _advice(diagnosis: Diagnosis, estimate: Estimate, fixes: Fixes) -> str:
    if diagnosis.cause == "host":
        return _host_advice(diagnosis.crash, estimate)
    steps = _steps_to_get_memory_back(diagnosis)
    if diagnosis.has_cure and not diagnosis.needs_edit:
        return _sentence(f"{' and '.join(steps)}, and leave your settings as they are.")
    if diagnosis.crash.is_outside_training:
        edit = _advice_outside_training(diagnosis, estimate)
    else:
        edit = fix_sentence(fixes)
    if diagnosis.has_cure:
        return _sentence(f"{' and '.join(steps)}. That leaves little room, so to be safe, {edit}")
    if diagnosis.cause == "unknown":
        return f"Check with nvidia-smi that nothing else uses the GPU. If nothing does, {edit}"
    return _sentence(", and ".join([*steps, edit]))


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def _disagreement_lines(diagnosis: Diagnosis) -> Iterator[Line]:
    factor, least_bytes = diagnosis.correction, diagnosis.crash.least_need_bytes
    if factor < NOTABLE_CORRECTION:
        return
    predicted_bytes = diagnosis.predicted_tensors_bytes
    evidence = "if the run had the GPU to itself, the prediction is too low"
    if least_bytes and least_bytes > predicted_bytes:
        evidence = (
            f"the prediction of {format_bytes(predicted_bytes)} of tensors is too low, since the "
            f"log shows at least {format_bytes(least_bytes)}"
        )
    yield (
        "Caution",
        f"{evidence}. The advice takes every recipe to need "
        f"{factor:.2f} times its prediction, and the truth may be more",
    )
    if factor > SUSPECT_CORRECTION:
        yield (
            "",
            "check that these are the settings of that run. Longer rows, weights in fp32, a second "
            "model or tensors that are kept from step to step would explain it",
        )


def _cause(diagnosis: Diagnosis) -> str:
    crash, memory = diagnosis.crash, diagnosis.crash.memory
    if crash.kind == "killed":
        return "probably the host's memory, not the GPU's. The kernel kills so when that runs out"
    if diagnosis.cause == "host":
        return "the host's memory ran out, not the GPU's"
    if diagnosis.cause == "unknown":
        lack = "shows enough free memory" if memory else "has no figures"
        return f"unknown. The run is predicted to fit, and the log {lack}"
    if diagnosis.cause == "memory_cap":
        allowed = format_bytes(memory.allowed_bytes or 0) if memory else "a share"
        return f"a cap. The process was allowed only {allowed} of the GPU"
    if memory is None:
        return "probably a real shortage. The log has no figures to prove it"
    if diagnosis.cause == "fragmentation":
        unused = (
            f"Torch had {format_bytes(memory.unused_bytes)} reserved but unused, in small pieces"
        )
        if diagnosis.allocator_setting is None:
            unused += ", though expandable segments were on"
        return f"fragmentation. {unused}"
    if diagnosis.cause == "other_process":
        return f"another process. {_sentence(_others(diagnosis, memory))}"
    return f"a real shortage. {_shortage(diagnosis, memory)}"


def _others(diagnosis: Diagnosis, memory: DeviceMemory) -> str:
    size = format_bytes(memory.other_processes_bytes)
    if diagnosis.others_are_own_ranks:
        contexts = counted(len(memory.listed_bytes), "small context")
        return f"{size} went to {contexts} on GPU 0, probably of this job's other ranks"
    return f"{size} of the GPU was not this process's"


def _shortage(diagnosis: Diagnosis, memory: DeviceMemory) -> str:
    room_bytes = memory.capacity_bytes - memory.outside_torch_bytes
    least_bytes = diagnosis.crash.least_need_bytes or 0
    need = f"The tensors needed at least {format_bytes(least_bytes)}"
    peak_bytes = 0 if diagnosis.crash.is_outside_training else diagnosis.predicted_tensors_bytes
    if not diagnosis.is_proven_short and peak_bytes > least_bytes:
        predicted = format_bytes(peak_bytes)
        need = f"The tensors are predicted to reach {predicted} at the peak of a step"
    text = f"{need}, and the GPU has room for {format_bytes(room_bytes)}"
    is_close = max(least_bytes, peak_bytes) < room_bytes
    if is_close:
        return f"{text}, which leaves too little for the allocator and the rest of the step"
    if diagnosis.must_free_gpu or diagnosis.allocator_setting:
        spare = format_bytes(memory.other_processes_bytes + memory.unused_bytes)
        text += f" even with the {spare} back that lay unused or with other processes"
    return text


def _steps_to_get_memory_back(diagnosis: Diagnosis) -> list[str]:
    steps = []
    crash = diagnosis.crash
    if crash.is_refused_by_a_cap or (crash.memory and crash.memory.allowed_bytes is not None):
        steps.append("lift the cap of set_per_process_memory_fraction")
    if diagnosis.must_free_gpu and diagnosis.others_are_own_ranks:
        steps.append("have each rank call torch.cuda.set_device(local_rank) before it uses a GPU")
    elif diagnosis.must_free_gpu:
        steps.append("free the GPU (nvidia-smi lists its processes)")
    if diagnosis.allocator_setting:
        steps.append(f"run with {diagnosis.allocator_setting}")
    return steps


def _advice_outside_training(diagnosis: Diagnosis, estimate: Estimate) -> str:
    if diagnosis.crash.phase == "saving":
        return (
            "save a sharded checkpoint, or gather it on the host. "
            "The settings of the training steps do not reach the saving."
        )
    change = "evaluate in smaller batches, and keep no logits on the GPU"
    if diagnosis.evaluation_edits:
        change = f"set {edits_in_words(estimate.problem, diagnosis.evaluation_edits)}"
    return f"{change}. The training's batch does not reach evaluation, which is not estimated."


def _host_advice(crash: Crash, estimate: Estimate) -> str:
    more = "Give the job more host memory (--mem in Slurm, or the container's limit)"
    if estimate.host_bytes:
        offloaded = format_bytes(estimate.host_bytes)
        return f"{more}, or offload less: this recipe is predicted to put {offloaded} on each node."
    if crash.phase == "loading":
        return f"{more}, or load the model in 16 bits and on one rank only."
    return f"{more}, or use fewer data loader workers, each of which may copy the data set."
