"""List what an edit may change beyond the recipe's layout: a kernel, the optimizer or the job."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.frameworks.transformers.keys import AXOLOTL, TOOLS
from autotune.inputs.commands.stack import Stack
from autotune.inputs.commands.trainer.stack import TrainerStack
from autotune.planning.command_suggestions import PAGED_8_BIT_ADAMW
from autotune.schema.pools import with_settings
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, Recipe

SHORTER_BY = (2, 4, 8)
MORE_DEVICES_BY = (2, 4, 8)


@dataclass(frozen=True)
class Variant:
    """A variant is the run with one such change. Its recipe's layout is then searched."""

    problem: Problem
    fields: Mapping[str, Choice] = field(default_factory=dict)
    """The recipe fields that it decides."""
    job: Mapping[str, Any] = field(default_factory=dict)
    """The keys of the job that it changes."""
    switches: Mapping[str, Choice] = field(default_factory=dict)
    """The Trainer's switches that make the change in a command."""
    tool_settings: Mapping[str, Any] = field(default_factory=dict)
    """The other settings in the tool's table that do."""
    consequence: str | None = None
    """How it changes what is learned, if it does."""

    def then(self, other: "Variant") -> "Variant":
        """Return this variant with the changes of another, which was made from its problem."""
        consequences = filter(None, (self.consequence, other.consequence))
        return Variant(
            other.problem,
            {**self.fields, **other.fields},
            {**self.job, **other.job},
            {**self.switches, **other.switches},
            {**self.tool_settings, **other.tool_settings},
            " and ".join(consequences) or None,
        )


def lossless_variants(variant: Variant, recipe: Recipe, stack: Stack | None) -> list[Variant]:
    """Return the variant, and it with the savings that change nothing but rounding."""
    job = variant.problem.job
    bases = [variant]
    # Under mixed precision, the frozen matrices compute in 16 bits however they were loaded.
    if job.fp32_frozen_weights and job.adapter != "none" and recipe.precision != "fp32":
        bases.append(variant.then(_loaded_in_16_bits(variant.problem)))
    return [found for base in bases for found in _with_liger(base, stack)]


def _with_liger(variant: Variant, stack: Stack | None) -> list[Variant]:
    variants = [variant]
    if not isinstance(stack, TrainerStack):
        return variants
    problem = variant.problem
    can_use_liger = problem.job.task == "lm" and problem.cluster.platform != "cpu"
    if can_use_liger and not stack.switch_value("use_liger_kernel"):
        liger = Variant(
            replace(problem, framework=replace(problem.framework, fused_elementwise=True)),
            {"fused_norm": True, "fused_loss": True},
            switches={"use_liger_kernel": True},
        )
        variants.append(variant.then(liger))
    return variants


def lossy_variants(problem: Problem, recipe: Recipe, stack: Stack | None) -> Iterator[Variant]:
    """Yield the changes to what is learned, the mildest first."""
    if stack is not None and not isinstance(stack, TrainerStack):
        return  # Only its recipe can be edited.
    job = problem.job
    if job.adapter == "none":
        yield from _smaller_state(problem, recipe, stack)
        yield _with_adapter(problem, "lora", stack)
    quantised = [_with_adapter(problem, "qlora", stack)] if job.adapter in ("none", "lora") else []
    yield from quantised
    if job.task == "grpo":  # Its length is the sum of two keys.
        return
    for variant in (Variant(problem), *quantised):
        for divisor in SHORTER_BY:
            yield variant.then(_with_shorter_rows(variant.problem, divisor))


def on_more_devices(problem: Problem) -> Iterator[Variant]:
    """Yield the run on ever more devices, with the same global batch."""
    if problem.cluster.pools:
        return
    for factor in MORE_DEVICES_BY:
        cluster = with_settings(problem.cluster, devices=factor * problem.cluster.devices)
        yield Variant(replace(problem, cluster=cluster))


def _smaller_state(problem: Problem, recipe: Recipe, stack: TrainerStack | None) -> list[Variant]:
    variants = []
    if recipe.optimizer == "adamw":
        in_8_bits = Variant(
            problem,
            {"optimizer": "adamw8bit"},
            switches={"optim": PAGED_8_BIT_ADAMW},
            consequence="keeps the optimizer's state in 8 bits",
        )
        variants.append(in_8_bits)
    # A sharding library keeps fp32 weights of its own, whatever a command loads.
    if recipe.master_weights and recipe.precision == "bf16" and not (stack and recipe.zero):
        fields: dict[str, Choice] = {"master_weights": False, "grad_dtype": "bf16"}
        if stack:
            fields["zero"] = 0
        in_bf16 = Variant(
            problem,
            fields,
            tool_settings={"dtype": "bfloat16"},
            consequence="steps the weights in BF16",
        )
        variants += [in_bf16, *(variant.then(in_bf16) for variant in variants)]
    return variants


def _with_shorter_rows(problem: Problem, divisor: int) -> Variant:
    seq_len = max(1, problem.job.seq_len // divisor)
    return Variant(
        problem.at_length(seq_len),
        job={"seq_len": seq_len},
        tool_settings={"max_length": seq_len},
        consequence=f"cuts rows at {seq_len:,} tokens",
    )


def _loaded_in_16_bits(problem: Problem) -> Variant:
    job = replace(problem.job, fp32_frozen_weights=False, kbit_upcast=None)
    return Variant(
        replace(problem, job=job),
        job={"fp32_frozen_weights": False},
        tool_settings={"dtype": "bfloat16" if "bf16" in problem.cluster.formats else "float16"},
    )


def _missing_axolotl_lora_keys(stack: TrainerStack) -> dict[str, Choice]:
    """Return the keys that the config lacks, of those for which Axolotl has no default."""
    rank = stack.setup.lora_rank
    needed: dict[str, Choice] = {"lora_r": rank, "lora_alpha": 2 * rank}
    if not stack.setup.lora_targets:
        needed["lora_target_linear"] = True
    return {key: value for key, value in needed.items() if stack.switch_value(key) is None}


def _with_adapter(problem: Problem, adapter: Any, stack: TrainerStack | None) -> Variant:
    settings: dict[str, Any] = {"adapter": "lora"}
    consequence = "trains a LoRA adapter and not the model"
    if adapter == "qlora":
        settings["quantised"] = True
        consequence = "trains an adapter on 4-bit weights (QLoRA)"
        if stack and TOOLS[stack.setup.tool] is AXOLOTL:
            settings["adapter"] = "qlora"
    job = replace(problem.job, adapter=adapter)
    fields: dict[str, Choice] = {}
    switches: dict[str, Choice] = {}
    if stack and problem.job.adapter == "none":
        job = replace(job, lora_rank=stack.setup.lora_rank)
        fields = {"master_weights": True, "grad_dtype": "fp32"}  # PEFT keeps adapters in fp32.
        if TOOLS[stack.setup.tool] is AXOLOTL:
            switches = _missing_axolotl_lora_keys(stack)
    variant = Variant(
        replace(problem, job=job),
        fields,
        switches=switches,
        job={"adapter": adapter},
        tool_settings=settings,
        consequence=consequence,
    )
    if not problem.job.fp32_frozen_weights:
        return variant
    return variant.then(_loaded_in_16_bits(variant.problem))
