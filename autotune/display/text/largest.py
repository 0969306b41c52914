"""Put the longest context or the largest micro-batch into words."""

from collections.abc import Iterator, Sequence

from autotune.display.text.lines import Line, under_heading
from autotune.display.text.section import Section, TextTable
from autotune.frameworks.vocabulary import recipe_in_words, settings_in_words
from autotune.inputs.config.comparisons import typed_settings
from autotune.planning.largest import MOST_ANSWERS_WITH_STEPS, Largest
from autotune.planning.plan import Plan
from autotune.planning.reach import Reach
from autotune.planning.size_steps import Step
from autotune.planning.sizer import MICRO_BATCHES_PER_STEP
from autotune.schema.request import Request
from autotune.schema.units import counted, format_bytes, rounded

STEP_LABELS = {
    "yours": "your command",
    "plain": "plain recipe",
    "checkpointing": "checkpointing",
    "chunked_loss": "chunked loss",
    "model_parallelism": "tp, cp or pp",
    "offload": "offload",
    "lora": "LoRA",
    "qlora": "QLoRA",
}
USUAL_CONTEXT_TOKENS = 8192  # Many models were trained on no more.
SMALLEST_GAIN = 1.02


def largest_sections(plan: Plan, words: Sequence[str], command: Sequence[str]) -> list[Section]:
    """Return the steps of each answer to `max`, and the answers side by side if several."""
    answers = plan.largest
    if not answers:
        return []
    if len(plan.clusters) == 1:
        return [_section(answers[0], "", list(_cautions(answers)))]
    if len(plan.clusters) > MOST_ANSWERS_WITH_STEPS:
        hint = "Steps", f"compare {MOST_ANSWERS_WITH_STEPS} or fewer to see how far each step goes"
        return [_side_by_side(plan, [hint])]
    sections = [_section(answer, f" for {_name(answer.request)}", []) for answer in answers]
    return [*sections, _side_by_side(plan, [])]


def _section(answer: Largest, whose: str, cautions: list[Line]) -> Section:
    steps = [*answer.steps, *answer.further]
    opening = f"{_title(answer)}{whose}, predicted. Each + adds to the rows above it."
    if answer.further:
        opening += " Each `or` is one change to the answer."
    labels = [_label(step, "+ ") for step in answer.steps]
    if answer.steps[0].name == "yours":
        labels[1] = "+ tuned layout"  # The command's own techniques stay, so it is not plain.
    labels += [_label(step, "or ") for step in answer.further]
    table = TextTable(
        headers=("with", *_headers(answer)),
        rows=[(label, *_cells(step.reach)) for label, step in zip(labels, steps, strict=True)],
        text_columns=("with", "recipe"),
        best_row=len(answer.steps) - 1,
    )
    lines = [
        *_limit_lines(answer),
        *_batch_lines(answer),
        *under_heading("Further", (_further_sentence(step, answer) for step in answer.further)),
        *cautions,
        *_speed_lines(answer),
        _verdict(answer),
    ]
    return Section(title=_title(answer) + whose, opening=[opening], table=table, lines=lines)


def _side_by_side(plan: Plan, lines: list[Line]) -> Section:
    answers = plan.largest
    first = answers[0]
    most = max(answers, key=lambda answer: answer.value)
    size, *others = _headers(first)
    rows = []
    for answer in answers:
        value, *cells = _cells(answer.reach)
        rows.append((_name(answer.request), value, answer.reach.limit.replace("_", " "), *cells))
    for entry in plan.clusters:
        if entry.problem:
            reason, _, _ = entry.problem.partition(". ")
            rows.append((_name(entry.request), "none", "", "", "", reason.rstrip(".")))
    heading, text = _verdict(most)
    return Section(
        title=_title(first),
        opening=[f"{_title(first)} of each, predicted. Each speed is at its own {size}."],
        table=TextTable(
            headers=("for", size, "limit", *others),
            rows=rows,
            text_columns=("for", "limit", "recipe"),
            best_row=answers.index(most),
        ),
        lines=[*lines, *_cautions(answers), (heading, f"for {_name(most.request)}, {text}")],
    )


def _title(answer: Largest) -> str:
    return "The longest context" if answer.is_length else "The largest micro-batch"


def _name(request: Request) -> str:
    return " ".join([request.problem.cluster.label, *typed_settings(dict(request.compared))])


def _headers(answer: Largest) -> tuple[str, ...]:
    return "length" if answer.is_length else "micro-batch", "tokens/s/device", "peak", "recipe"


def _cells(reach: Reach | None) -> tuple[str, ...]:
    if reach is None:
        return "none", "", "", ""
    best = reach.best
    return (
        f"{reach.size:,}",
        rounded(best.prediction.tokens_per_s_per_device),
        format_bytes(best.prediction.peak_bytes),
        recipe_in_words(best.problem, best.recipe),
    )


def _label(step: Step, prefix: str) -> str:
    if step.name in ("yours", "plain"):
        return STEP_LABELS[step.name]
    if step.name == "more_devices":
        return f"{prefix}{step.settings['cluster.devices']:,} devices"
    if step.name == "other_global_batch":
        return f"{prefix}another global batch"
    return prefix + STEP_LABELS[step.name]


def _further_sentence(step: Step, answer: Largest) -> str:
    typed = " ".join(f"{key}={value}" for key, value in step.settings.items())
    text = f"{typed} goes no further"
    if step.reach and step.reach.size > answer.value:
        text = f"{typed} reaches {step.reach.size:,}"
    if step.without_offload:
        text += f" ({step.without_offload:,} with no offload)"
    return f"{text}, and changes what is learned" if step.changes_learning else text


def _limit_lines(answer: Largest) -> Iterator[Line]:
    reach, problem = answer.reach, answer.best.problem
    reasons = {
        "memory": f"memory: at {reach.next_size or 0:,}, no recipe has a chance of "
        f"{answer.sizer.fit_probability:.0%} to fit",
        "positions": f"the model, and not memory: {problem.model.name} has {answer.value:,} "
        "positions",
        "data": "the data, and not memory: no sequence is longer. For what memory allows, leave "
        "out job.lengths or job.dataset",
        "global_batch": f"the global batch of {problem.job.global_batch:,}, and not memory: it "
        "allows no larger micro-batch",
        "rules": f"a rule, and not memory. At {reach.next_size or 0:,}: {reach.refusal}",
        "search": "the search, and not memory: nothing larger is tried",
    }
    yield "Bound by", reasons[reach.limit]
    if reach.limit == "memory" and answer.best.host_bytes:
        capacity_bytes = problem.cluster.host_capacity_bytes
        room = f"of {format_bytes(capacity_bytes)}" if capacity_bytes else "with no known limit"
        yield "", f"it offloads {format_bytes(answer.best.host_bytes)} to a node's memory {room}"
    held_back = [
        _label(step, "")
        for step in (*answer.steps[:-1], *answer.further)
        if step.reach and step.reach.limit in ("rules", "global_batch")
    ]
    if held_back and reach.limit != "global_batch":
        yield "", f"the global batch or a rule, and not memory, stops: {'; '.join(held_back)}"


def _batch_lines(answer: Largest) -> Iterator[Line]:
    problem, recipe = answer.best.problem, answer.best.recipe
    batch = problem.job.global_batch
    texts = []
    if not answer.sizer.has_own_batch and answer.is_length:
        texts.append(f"job.global_batch is not set, so each length has its default: here {batch:,}")
    elif not answer.sizer.has_own_batch:
        texts.append(
            f"job.global_batch is not set, so it is {MICRO_BATCHES_PER_STEP} micro-batches a "
            f"device: here {batch:,}. Set it to your training's"
        )
    elif not answer.is_length and answer.reach.limit == "memory":
        texts.append(f"only micro-batches that divide the global batch of {batch:,} are tried")
    sharing = problem.cluster.devices // problem.dp(recipe)
    if not answer.is_length and sharing > 1:
        texts.append(f"{sharing:,} devices share each micro-batch")
    yield from under_heading("Batch", texts)


def _cautions(answers: Sequence[Largest]) -> Iterator[Line]:
    longest = max(answers, key=lambda answer: answer.value)
    model = longest.best.problem.model
    if longest.is_length and longest.value > USUAL_CONTEXT_TOKENS and not model.learned_positions:
        yield (
            "Caution",
            f"only memory is judged. Beyond the context that {model.name} was trained on "
            "(max_position_embeddings in its config.json), it needs its positions extended",
        )


def _speed_lines(answer: Largest) -> Iterator[Line]:
    """Yield the faster choice that a user may prefer to the very largest."""
    speed = answer.best.prediction.tokens_per_s_per_device
    if fastest := answer.fastest:
        gain = fastest.prediction.tokens_per_s_per_device / speed
        if gain >= SMALLEST_GAIN and fastest.recipe.micro_batch < answer.value:
            recipe = recipe_in_words(fastest.problem, fastest.recipe)
            text = f"a micro-batch of {fastest.recipe.micro_batch:,} is {gain:.2f}x as fast"
            yield "Faster", f"{text}, with {recipe}"
        else:
            yield "Faster", "no smaller micro-batch would gain 2%"
    if answer.steps[-1].name == "offload" and (before := answer.steps[-2].reach):
        size = counted(before.size, "token") if answer.is_length else f"{before.size:,}"
        yield "On device", f"with no offload, the most is {size}"


def _verdict(answer: Largest) -> Line:
    problem = answer.best.problem
    setting = f"a micro-batch of {answer.value:,}"  # The recipe names its key.
    if answer.is_length:
        setting = settings_in_words(problem, {answer.key: answer.value})
    recipe = recipe_in_words(problem, answer.best.recipe)
    text = f"{setting} fits, with {recipe}"
    if answer.is_length and answer.request.trainer.capabilities.edits_command:
        text += ". Set that length in your command before you measure it"
    return "Longest" if answer.is_length else "Largest", text
