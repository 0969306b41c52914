"""List the steps that lead up to the largest size, and those that would go further."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from autotune.frameworks.legality import stays_expressible
from autotune.frameworks.transformers.limits import can_offload_activations
from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.maximum import GLOBAL_BATCH_KEY
from autotune.inputs.config.unsized import DEVICES_KEY
from autotune.planning.ranker import NO_OFFLOAD
from autotune.planning.reach import Reach, reach_of
from autotune.planning.sizer import Sizer, low_memory_space, searched_axes
from autotune.planning.suggestions import MOST_DEVICES
from autotune.schema.errors import BadInput
from autotune.schema.offload import offloaded
from autotune.schema.recipe import RECIPE_FIELDS, SIMPLEST, Axes, Choice, Recipe

StepName = Literal[
    "yours",
    "plain",
    "checkpointing",
    "chunked_loss",
    "model_parallelism",
    "offload",
    "activation_offload",
    "lora",
    "qlora",
    "more_devices",
    "other_global_batch",
]
# The lossless techniques with their fields, in the order in which people reach for them.
TECHNIQUES: dict[StepName, tuple[str, ...]] = {
    "checkpointing": ("recompute",),
    "chunked_loss": ("fused_loss",),
    "model_parallelism": ("tp", "cp", "pp"),
    "offload": ("offload",),
}
SMALLER_ADAPTERS: dict[str, tuple[StepName, ...]] = {
    "none": ("lora", "qlora"),
    "lora": ("qlora",),
    "dora": ("qlora",),
}
SMALLEST_GAIN = 1.02


@dataclass(frozen=True, kw_only=True)
class Step:
    """A step is one technique or change of settings, and how far the size goes with it."""

    name: StepName
    reach: Reach | None
    """It is None if no size fits."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What to add to the command, for a step that the plan does not take by itself."""
    changes_learning: bool = False
    without_offload: int | None = None
    """How far a change goes with no offload, if it gains nothing on an answer that offloads."""

    def gains_on(self, answer: Reach) -> bool:
        """Return whether it goes notably further than the answer."""
        return self.reach is not None and self.reach.size >= SMALLEST_GAIN * answer.size

    def to_json(self) -> dict[str, Any]:
        """Return one entry of `steps` or `further`."""
        reach = self.reach
        return {
            "step": self.name,
            "value": reach.size if reach else None,
            "without_offload": self.without_offload,
            "limit": reach.limit if reach else None,
            "settings": self.settings,
            "changes_learning": self.changes_learning,
            "best": reach.best.to_json() if reach else None,
        }


def steps_up_to(sizer: Sizer, answer: Reach) -> list[Step]:
    """Return the default recipe, and then each technique that the plan searches, added in turn."""
    request = sizer.stand_in
    axes = searched_axes(sizer.ranker, request.axes)
    steps = []
    if own := sizer.ranker.command_recipe:
        as_it_is: Axes = {name: (getattr(own, name),) for name in RECIPE_FIELDS}
        if not sizer.is_length:
            del as_it_is["micro_batch"]
        steps.append(Step(name="yours", reach=reach_of(sizer, as_it_is)))

    plain = own or request.problem.framework.default_recipe
    added = [name for name in _choices(sizer, axes) if not _uses(plain, TECHNIQUES[name])]
    start = None
    for count, name in enumerate(["plain", *added]):
        still_off = [field for later in added[count:] for field in TECHNIQUES[later]]
        changes = {field: axes[field] for name in added for field in TECHNIQUES[name]}
        changes |= {field: _off(field) for field in still_off if _may_be_off(axes, field)}
        needs_more = _uses(answer.best.recipe, tuple(still_off))
        reach = reach_of(sizer, changes, start) if needs_more else answer
        steps.append(Step(name=name, reach=reach))
        if reach and reach.size >= answer.size:
            break
        start = reach.size if reach else None
    return steps


def further_steps(sizer: Sizer, answer: Reach) -> list[Step]:
    """Return each change that the plan does not make by itself, taken alone."""
    if answer.limit in ("positions", "data", "search"):
        return []
    steps = list(_another_global_batch(sizer, answer))
    if answer.limit == "memory" or not steps:
        steps += _closed_techniques(sizer, answer)
        steps += _activation_offload(sizer, answer)
        steps += _smaller_adapters(sizer, answer)
        steps += _more_devices(sizer, answer)
    return steps


def _closed_techniques(sizer: Sizer, answer: Reach) -> Iterator[Step]:
    """Yield the techniques that the settings or the command rule out, and the framework has."""
    axes = searched_axes(sizer.ranker, sizer.stand_in.axes)
    for name, fields in TECHNIQUES.items():
        if name == "model_parallelism" and sizer.ranker.own_command:
            continue  # It is no setting of a script that lacks it.
        opened: Axes = dict.fromkeys(fields)
        is_closed = all(axes[field] in ((), _off(field)) for field in fields)
        if not is_closed or _uses(answer.best.recipe, fields):
            continue
        if name in _choices(sizer, axes | opened):
            settings = {f"recipe.{field}": AUTO for field in fields}
            yield Step(name=name, reach=reach_of(sizer, opened, answer.size), settings=settings)


def _activation_offload(sizer: Sizer, answer: Reach) -> Iterator[Step]:
    """Yield a tool's own activation offloading, which a plan leaves out for want of an export."""
    if sizer.ranker.own_command or not can_offload_activations(sizer.stand_in.problem):
        return
    if "activations" in offloaded(answer.best.recipe.offload):
        return
    values: dict[str, Choice] = {"offload": "activations"}
    if sizer.stand_in.problem.cluster.devices > 1:  # With no export to keep to, these would open.
        values |= {"tp": answer.best.recipe.tp, "cp": answer.best.recipe.cp}
    if reach := reach_of(sizer, {name: (value,) for name, value in values.items()}, answer.size):
        settings = {f"recipe.{name}": value for name, value in values.items()}
        yield Step(name="activation_offload", reach=reach, settings=settings)


def _smaller_adapters(sizer: Sizer, answer: Reach) -> Iterator[Step]:
    for adapter in SMALLER_ADAPTERS.get(sizer.stand_in.problem.job.adapter, ()):
        if step := _step_with(adapter, {"job.adapter": adapter}, sizer, answer):
            yield step


def _more_devices(sizer: Sizer, answer: Reach) -> Iterator[Step]:
    """Yield twice the devices. A stated batch is doubled too if they cannot share it."""
    problem = sizer.stand_in.problem
    cluster = problem.cluster
    devices = 2 * cluster.devices
    if devices > cluster.devices_per_node:
        devices += -devices % cluster.devices_per_node
    if cluster.pools or devices > MOST_DEVICES:
        return
    settings = {DEVICES_KEY: devices}
    step = _step_with("more_devices", settings, sizer, answer)
    if step is None and sizer.has_own_batch:
        settings[GLOBAL_BATCH_KEY] = 2 * problem.job.global_batch
        step = _step_with("more_devices", settings, sizer, answer)
    if step:
        yield step


def _another_global_batch(sizer: Sizer, answer: Reach) -> Iterator[Step]:
    """Yield the size that memory alone allows, if the global batch holds it back."""
    batch: int | str
    if sizer.is_length and answer.limit == "rules" and not sizer.has_own_batch:
        # At great lengths the default batch has fewer sequences than there are devices.
        batch = sizer.stand_in.problem.cluster.devices
    elif sizer.has_own_batch and not sizer.is_length:
        batch = AUTO
    else:
        return
    step = _step_with("other_global_batch", {GLOBAL_BATCH_KEY: batch}, sizer, answer)
    if step and step.reach and step.reach.size > answer.size:
        yield replace(step, settings={GLOBAL_BATCH_KEY: step.reach.best.problem.job.global_batch})


def _step_with(
    name: StepName, settings: dict[str, Any], sizer: Sizer, answer: Reach
) -> Step | None:
    """Return the step to a changed job or cluster, or None if the framework cannot run that."""
    problem = sizer.stand_in.problem
    # The user's own recipe need not be legal for the changed job, but its batch still holds.
    kept: dict[str, Any] = {"baseline": {}}
    if sizer.has_own_batch:
        kept[GLOBAL_BATCH_KEY] = problem.job.global_batch
    try:
        changed = Sizer(sizer.request, kept | settings)
    except BadInput:
        return None
    if not stays_expressible(changed.stand_in.problem, problem):
        return None
    reach = reach_of(changed, {}, answer.size)
    if reach is None:
        return None
    changes_learning = any(key.startswith("job.") for key in settings)
    step = Step(name=name, reach=reach, settings=settings, changes_learning=changes_learning)
    axes = searched_axes(sizer.ranker, changed.stand_in.axes)
    offloads = answer.best.recipe.offload != "none" and _may_be_off(axes, "offload")
    if step.gains_on(answer) or not offloads:
        return step
    # Offload hides what the change saves, since it has moved the same bytes already.
    on_device = reach_of(changed, {"fused_loss": axes["fused_loss"]} | NO_OFFLOAD, reach.size)
    return replace(step, without_offload=on_device.size if on_device else None)


def _choices(sizer: Sizer, axes: Axes) -> list[StepName]:
    """Return the techniques that these axes leave open, and that some legal recipe uses."""
    try:
        recipes = low_memory_space(sizer.ranker, sizer.stand_in, axes).recipes
    except BadInput:
        return []
    return [
        name
        for name, fields in TECHNIQUES.items()
        if any(
            _may_be_off(axes, field) and recipes.values_of(field) != set(_off(field))
            for field in fields
        )
    ]


def _may_be_off(axes: Axes, field: str) -> bool:
    """Return whether the axes leave a choice between the field's off value and another."""
    values = axes[field]
    return values is None or (len(values) > 1 and getattr(SIMPLEST, field) in values)


def _uses(recipe: Recipe, fields: tuple[str, ...]) -> bool:
    return any(getattr(recipe, field) != getattr(SIMPLEST, field) for field in fields)


def _off(field: str) -> tuple[Any]:
    return (getattr(SIMPLEST, field),)
