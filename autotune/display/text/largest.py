"""Put the longest context or the largest micro-batch into words."""

from collections.abc import Iterator

from autotune.display.text.launch_needs import launch_lines
from autotune.display.text.lines import Line, under_heading
from autotune.display.text.section import Section, TextTable
from autotune.frameworks.vocabulary import SEPARATOR, settings_in_words, uses_tool_keys
from autotune.inputs.config.comparisons import typed_settings
from autotune.planning.estimate import Estimate
from autotune.planning.largest import Largest
from autotune.planning.plan import Plan
from autotune.planning.reach import Reach
from autotune.planning.size_steps import SMALLEST_GAIN, Step
from autotune.planning.sizer import MICRO_BATCHES_PER_STEP
from autotune.priors.uncertainty import HOST_MEMORY_ERROR, chance_of_fitting
from autotune.schema.request import Request
from autotune.schema.units import format_bytes, rounded

STEP_LABELS = {
    "yours": "your command",
    "plain": "default recipe",
    "checkpointing": "checkpointing",
    "chunked_loss": "chunked loss",
    "model_parallelism": "tp, cp or pp",
    "offload": "offload",
    "activation_offload": "activation offload",
    "lora": "LoRA",
    "qlora": "QLoRA",
    "other_global_batch": "another global batch",
}
CHANGES = "changes to the recipe"
USUAL_CONTEXT_TOKENS = 8192  # Many models were trained on no more.


def largest_sections(plan: Plan) -> list[Section]:
    """Return the steps of the answer to `max`, or the answers side by side if there is a list."""
    if not plan.largest:
        return []
    return [_with_steps(plan.largest[0]) if len(plan.clusters) == 1 else _side_by_side(plan)]


def _with_steps(answer: Largest) -> Section:
    opening = f"{_title(answer)}, predicted. Each + adds to the row above it."
    if answer.further:
        opening += " Each `or` is one change to the answer."
    rows = list(_rows_up_to(answer))
    table = TextTable(
        headers=("with", *_headers(answer), CHANGES),
        rows=[*rows, *(_further_row(step, answer) for step in answer.further)],
        text_columns=("with", CHANGES),
        best_row=len(rows) - 1,
    )
    lines = [
        *under_heading("Bound by", _limits(answer)),
        *under_heading("Batch", _batch_sentences(answer)),
        *under_heading("No gain", _no_gain_sentences(answer)),
        *_further_lines(answer),
        *_faster_lines(answer),
        *_context_lines(answer),
        _verdict(answer),
    ]
    return Section(title=_title(answer), opening=[opening], table=table, lines=lines)


def _side_by_side(plan: Plan) -> Section:
    most = max(plan.largest, key=lambda answer: answer.value)
    size, *others = _headers(most)
    rows = []
    for answer in plan.largest:
        value, *cells = _cells(answer.reach)
        limit = answer.reach.limit.replace("_", " ")
        rows.append((_name(answer.request), value, limit, *cells, answer.best.name))
    for entry in plan.clusters:
        if entry.problem:
            reason, _, _ = entry.problem.partition(". ")
            rows.append((_name(entry.request), "none", "", "", reason.rstrip(".")))
    heading, text = _verdict(most)
    return Section(
        title=_title(most),
        opening=[f"{_title(most)} of each, predicted. Each speed is at its own {size}."],
        table=TextTable(
            headers=("for", size, "bound by", *others, "recipe"),
            rows=rows,
            text_columns=("for", "bound by", "recipe"),
            best_row=plan.largest.index(most),
        ),
        lines=[
            ("Steps", "plan one of these alone to see how far each technique goes"),
            *_context_lines(most),
            *launch_lines(most.best),
            (heading, f"for {_name(most.request)}, {text}"),
        ],
    )


def _title(answer: Largest) -> str:
    return "The longest context" if answer.is_length else "The largest micro-batch"


def _name(request: Request) -> str:
    return " ".join([request.problem.cluster.label, *typed_settings(dict(request.compared))])


def _headers(answer: Largest) -> tuple[str, ...]:
    return "length" if answer.is_length else "micro-batch", "tokens/s/device"


def _cells(reach: Reach | None) -> tuple[str, ...]:
    if reach is None:
        return "none", ""
    return f"{reach.size:,}", rounded(reach.best.prediction.tokens_per_s_per_device)


def _label(step: Step) -> str:
    if step.name == "more_devices":
        return f"{step.settings['cluster.devices']:,} devices"
    return STEP_LABELS[step.name]


def _rows_up_to(answer: Largest) -> Iterator[tuple[str, ...]]:
    """Yield the first step with its whole recipe, and each later one with what it changes."""
    earlier = None
    for index, step in enumerate(answer.steps):
        label = f"+ {_label(step)}" if index else _label(step)
        if index and step.name == "plain":  # It keeps the techniques of the user's command.
            if step.reach and earlier and step.reach.size <= earlier.size:
                continue
            label = "+ tuned layout"
        changes = _changes(step.reach.best, earlier and earlier.best) if step.reach else []
        yield label, *_cells(step.reach), _separator(answer.best).join(changes)
        earlier = step.reach or earlier


def _further_row(step: Step, answer: Largest) -> tuple[str, ...]:
    """Return a row whose changes begin with the settings to type."""
    text = " ".join(f"{key}={value}" for key, value in step.settings.items())
    if step.changes_learning:
        text += " (changes what is learned)"
    if step.reach and (changes := _changes(step.reach.best, answer.best)):
        text += f": {_separator(answer.best).join(changes)}"
    return f"or {_label(step)}", *_cells(step.reach), text


def _changes(estimate: Estimate, earlier: Estimate | None) -> list[str]:
    """Return the parts of a recipe's name that are new, and then those that it has dropped."""
    separator = _separator(estimate)
    parts = estimate.name.split(separator)
    earlier_parts = earlier.name.split(separator) if earlier else []
    kinds = set(map(_kind, parts))
    changes = [part for part in parts if part not in earlier_parts]
    if dropped := [part for part in earlier_parts if _kind(part) not in kinds]:
        changes.append(f"without {' or '.join(dropped)}")
    return changes


def _kind(part: str) -> str:
    """Return a part without its value: "fsdp" of "fsdp=full_shard", and "tp" of "tp4"."""
    if part.startswith(("offload-", "recompute-")):
        return part.partition("-")[0]
    return part.partition("=")[0].rstrip("0123456789")


def _separator(estimate: Estimate) -> str:
    return SEPARATOR if uses_tool_keys(estimate.problem) else " "


def _limits(answer: Largest) -> Iterator[str]:
    reach, problem = answer.reach, answer.best.problem
    yield {
        "memory": _memory_limit(answer),
        "positions": f"the model, and not memory: {problem.model.name} has {answer.value:,} "
        "positions",
        "data": "the data, and not memory: no sequence is longer. For what memory allows, leave "
        "out job.lengths or job.dataset",
        "global_batch": f"the global batch of {problem.job.global_batch:,}, and not memory",
        "rules": f"a rule, and not memory. At {reach.next_size or 0:,}: {reach.refusal}",
        "search": "the search, and not memory: nothing larger is tried",
    }[reach.limit]
    held_back = [
        _label(step)
        for step in (*answer.steps[:-1], *answer.further)
        if step.reach and step.reach.limit in ("rules", "global_batch")
    ]
    if held_back and reach.limit != "global_batch":
        yield f"the global batch or a rule, and not memory, stops: {'; '.join(held_back)}"


def _memory_limit(answer: Largest) -> str:
    """Return which memory runs out, and why the answer leaves some of it free."""
    best, cluster = answer.best, answer.best.problem.cluster
    unsafe = (
        f"at {answer.reach.next_size or 0:,} the chance to fit is under "
        f"{answer.sizer.fit_probability:.0%} (search.min_fit_probability)"
    )
    if best.host_bytes and (host_bytes := cluster.host_capacity_bytes):
        on_host = chance_of_fitting(best.host_bytes, host_bytes, HOST_MEMORY_ERROR)
        on_device = best.prediction.fit_probability / on_host
        if on_host < on_device:
            return f"the host's memory of {format_bytes(host_bytes)}: {unsafe}"
    return f"memory: {unsafe}. What the peak leaves free is for overhead and the estimate's error"


def _batch_sentences(answer: Largest) -> Iterator[str]:
    if answer.is_length:
        return
    problem = answer.best.problem
    batch = problem.job.global_batch
    if not answer.sizer.has_own_batch:
        yield (
            f"job.global_batch is not set, so it is {MICRO_BATCHES_PER_STEP} micro-batches a "
            f"device: here {batch:,}. Set it to your training's"
        )
    elif answer.reach.limit == "memory":
        yield f"only micro-batches that divide the global batch of {batch:,} are tried"
    sharing = problem.cluster.devices // problem.dp(answer.best.recipe)
    if sharing > 1:
        yield f"{sharing:,} devices share each micro-batch"


def _no_gain_sentences(answer: Largest) -> Iterator[str]:
    """Yield why smaller or sharded weights do not help, and what they would do with no offload."""
    steps = [
        step
        for step in answer.further
        if step.name in ("lora", "qlora", "more_devices")
        and step.reach
        and step.reach.limit == "memory"
        and not step.gains_on(answer.reach)
    ]
    if not steps or answer.reach.limit != "memory":
        return
    text = f"{', '.join(map(_label, steps))}: each device holds as many activations as before"
    if any(step.reach and step.reach.size < answer.value for step in steps):
        text += ", and more buffers"
    on_device = [step for step in steps if step.without_offload]
    if sizes := [f"{step.without_offload:,} with {_label(step)}" for step in on_device]:
        text += f". If nothing is offloaded: {', '.join(sizes)}"
    yield text


def _further_lines(answer: Largest) -> Iterator[Line]:
    """Yield why the answer lacks activation offloading, if that goes further on these devices."""
    for step in answer.further:
        if step.name == "activation_offload" and step.gains_on(answer.reach):
            yield "Further", "activation offload goes further, but no export writes its setting"


def _faster_lines(answer: Largest) -> Iterator[Line]:
    """Yield the smaller micro-batch that a user may prefer to the largest."""
    if fastest := answer.fastest:
        speed = answer.best.prediction.tokens_per_s_per_device
        gain = fastest.prediction.tokens_per_s_per_device / speed
        if gain >= SMALLEST_GAIN and fastest.recipe.micro_batch < answer.value:
            text = f"a micro-batch of {fastest.recipe.micro_batch:,} is {gain:.2f}x as fast"
            yield "Faster", f"{text}, with {fastest.name}"


def _context_lines(answer: Largest) -> Iterator[Line]:
    """Yield a caution if the length may be beyond what the model was trained on."""
    model = answer.best.problem.model
    stated = model.max_position_embeddings
    is_within = answer.value <= (stated or USUAL_CONTEXT_TOKENS)
    if not answer.is_length or model.learned_positions or is_within:
        return
    if stated:
        known = f"{model.name} has max_position_embeddings={stated}, and"
    else:
        known = "check the model's max_position_embeddings, since"
    yield "Caution", f"{known} a longer context needs RoPE scaling"


def _verdict(answer: Largest) -> Line:
    if not answer.is_length:  # The recipe names its key.
        return "Largest", f"a micro-batch of {answer.value:,} fits, with {answer.best.name}"
    setting = settings_in_words(answer.best.problem, {answer.key: answer.value})
    text = f"{setting} fits, with {answer.best.name}"
    if answer.request.trainer.capabilities.edits_command:
        text += ". Set that length in your command before you measure it"
    return "Longest", text
