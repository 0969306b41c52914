"""The sizing rules. Each sees one way in which a job suits the hardware badly, and proposes fixes.

They are from Anthony et al. (arXiv 2401.14489), SonicMoE (arXiv 2512.14080), Megatron-Core's guide
and the Ultra-Scale Playbook. A rule only proposes: the time model says what a fix gains.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from autotune.frameworks.legality import legal_values
from autotune.frameworks.vocabulary import changes_in_words
from autotune.priors.kernels import TILE
from autotune.priors.layouts import FUSED_DISPATCHERS
from autotune.rules.counts import divisors
from autotune.rules.fields.attention import has_dropout, torch_may_pick_cudnn
from autotune.schema.attention_kernels import NAMED_KERNELS, default_varies, package_of
from autotune.schema.attention_rates import KernelRate, kernel_rate
from autotune.schema.formats import format_of
from autotune.schema.layer_pattern import ATTENTION
from autotune.schema.model import Model
from autotune.schema.model_blocks import scans_of
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe, expert_tp_size
from autotune.workload.blocks.mamba import Mamba

ALIGNED = 64  # elements
FAST_HEAD_SIZES = (64, 128)
SCAN_HEAD_SIZES = (32, 64, 128)
LONG_SEQUENCE = 8192
# Two benchmarks of one kernel on one kind of device often differ by a tenth.
CLEARLY_FASTER = 1.15


@dataclass(frozen=True)
class Proposal:
    """What is wrong, and the settings of the model or the recipe that may mend it."""

    fault: str
    fix: str = ""
    """The fix in words, where the settings do not speak for themselves."""
    model: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    is_for_plans: bool = False
    """A plan shows it too, since no default axis searches the setting that it changes."""


Proposals = Iterator[Proposal]
SizingRule = Callable[[Problem, Recipe], Proposals]
SIZING_RULES: dict[str, SizingRule] = {}


def sizing_rule(check: SizingRule) -> SizingRule:
    """Register a rule under its function's name, which findings show."""
    SIZING_RULES[check.__name__] = check
    return check


def round_up(size: float, multiple: int) -> int:
    """Return the smallest multiple that is at least this size."""
    return math.ceil(size / multiple) * multiple


def other_heads(model: Model) -> Iterator[dict[str, int]]:
    """Yield the same widths of queries, keys and values, in heads that kernels are built for."""
    if model.kv_lora_rank or model.v_head_dim or not model.has(ATTENTION):
        return
    for size in FAST_HEAD_SIZES:
        if size != model.head_dim and model.kv_width % size == 0:
            heads, kv_heads = model.query_width // size, model.kv_width // size
            yield {"heads": heads, "kv_heads": kv_heads, "head_dim": size}


def _padding(name: str, size: int, shards: int) -> Proposals:
    multiple = ALIGNED * shards
    if size % multiple == 0:
        return
    if size % 2:
        fault = "odd"
    elif shards > 1:
        fault = f"not a multiple of {ALIGNED} x tp = {multiple}"
    else:
        fault = f"not a multiple of {ALIGNED}"
    padded = round_up(size, multiple)
    yield Proposal(f"{name} {size} is {fault}", f"pad to {padded}", model={name: padded})


def _other_values(fault: str, name: str, values: Iterable[Any]) -> Proposals:
    return (Proposal(fault, recipe={name: value}) for value in values)


def _larger_micro_batches(problem: Problem, recipe: Recipe) -> list[int]:
    sizes = divisors(problem.job.global_batch // problem.dp(recipe))
    return [size for size in sizes if size > recipe.micro_batch][:4]


@sizing_rule
def vocab_alignment(problem: Problem, recipe: Recipe) -> Proposals:
    """Pad the vocabulary, so that the head's matmuls are aligned."""
    return _padding("vocab", problem.model.vocab, recipe.tp)


@sizing_rule
def ffn_alignment(problem: Problem, recipe: Recipe) -> Proposals:
    """Pad the width of the MLP or of the experts."""
    expert_tp = expert_tp_size(recipe.tp, recipe.ep, recipe.expert_tp)
    yield from _padding("ffn_hidden", problem.model.ffn_hidden, recipe.tp)
    yield from _padding("expert_ffn_hidden", problem.model.expert_ffn_hidden, expert_tp)
    yield from _padding("moe_latent", problem.model.moe_latent or 0, 1)


@sizing_rule
def hidden_alignment(problem: Problem, recipe: Recipe) -> Proposals:
    """Pad the hidden size."""
    return _padding("hidden", problem.model.hidden, 1)


@sizing_rule
def head_size(problem: Problem, recipe: Recipe) -> Proposals:
    """Use heads of a size that attention kernels are built for."""
    fault = f"{problem.model.heads} heads of {problem.model.head_dim} make attention slow"
    for heads in other_heads(problem.model):
        yield Proposal(fault, f"use {heads['heads']} heads of {heads['head_dim']}", model=heads)
    model = problem.model
    nearest = min(FAST_HEAD_SIZES, key=lambda size: abs(size - model.head_dim))
    # No other count of heads has the same width, so the width changes a little.
    if model.has(ATTENTION) and model.head_dim % 8 and not any(other_heads(model)):
        yield Proposal(fault, f"use heads of {nearest}", model={"head_dim": nearest})


@sizing_rule
def scan_alignment(problem: Problem, recipe: Recipe) -> Proposals:
    """Cut a scan's width into other heads, since its first projection has outputs for each head."""
    for scan in scans_of(problem.model):
        outputs = scan.projected_width // recipe.tp
        if outputs % ALIGNED == 0:
            continue
        fault = (
            f"a rank's projection into the scan has {outputs} outputs, not a multiple of {ALIGNED}"
        )
        keys = ("delta_value_heads", "delta_value_dim")
        if isinstance(scan, Mamba):
            keys = ("mamba_heads", "mamba_head_dim")
        for size in SCAN_HEAD_SIZES:
            heads, left_over = divmod(scan.width, size)
            if not left_over:
                sizes = dict(zip(keys, (heads, size), strict=True))
                yield Proposal(fault, f"use {heads} heads of {size}", model=sizes)


@sizing_rule
def wave_quantisation(problem: Problem, recipe: Recipe) -> Proposals:
    """Trim the MLP a little, if its widest matmul then needs one wave of tiles fewer."""
    model, units = problem.model, problem.cluster.compute_units
    if not units or not model.ffn_hidden:
        return
    tile_rows = math.ceil(recipe.micro_batch * problem.job.example_len / recipe.cp / TILE)
    tile_columns = math.ceil(model.mlp_inputs * model.ffn_hidden / recipe.tp / TILE)
    waves = tile_rows * tile_columns / units
    fitting_columns = math.floor(waves) * units // tile_rows
    width = fitting_columns * TILE * recipe.tp // model.mlp_inputs
    if 0 < waves % 1 < 0.25 and 0.97 * model.ffn_hidden <= width < model.ffn_hidden:
        fault = (
            f"the MLP's matmul takes {waves:.2f} waves of {units} tiles, "
            "so its last is nearly empty"
        )
        yield Proposal(fault, f"trim ffn_hidden to {width}", model={"ffn_hidden": width})


@sizing_rule
def small_micro_batch(problem: Problem, recipe: Recipe) -> Proposals:
    """Raise the micro-batch."""
    tokens = recipe.micro_batch * problem.job.example_len // recipe.cp
    fault = f"a micro-batch of {tokens:,} tokens leaves the device waiting, and a larger one fits"
    return _other_values(fault, "micro_batch", _larger_micro_batches(problem, recipe))


@sizing_rule
def tp_across_nodes(problem: Problem, recipe: Recipe) -> Proposals:
    """Keep tensor parallelism within the fast links."""
    linked = problem.cluster.linked_devices
    if recipe.tp > linked:
        fault = f"tp={recipe.tp} leaves the {linked} devices with fast links"
        yield Proposal(fault, recipe={"tp": linked})
        yield Proposal(fault, recipe={"tp": linked, "pp": recipe.pp * recipe.tp // linked})


@sizing_rule
def tp_too_large(problem: Problem, recipe: Recipe) -> Proposals:
    """Lower tp as far as memory allows."""
    if recipe.tp <= problem.cluster.linked_devices:
        fault = f"tp={recipe.tp} is more than memory needs"
        yield from _other_values(fault, "tp", divisors(recipe.tp)[:-1])


@sizing_rule
def partial_mesh(problem: Problem, recipe: Recipe) -> Proposals:
    """Use a whole node or none of it, where each pair of devices has a link of its own."""
    if problem.cluster.topology != "mesh":
        return
    node = problem.cluster.devices_per_node
    for name in ("tp", "ep", "shard_group"):
        ranks = getattr(recipe, name) or 1
        if 1 < ranks < node:
            fault = f"{name}={ranks} uses {ranks - 1} of each device's {node - 1} links"
            yield from _other_values(fault, name, (1, node))


@sizing_rule
def tp_overlap(problem: Problem, recipe: Recipe) -> Proposals:
    """Overlap tp's collectives with its matmuls."""
    if recipe.tp == 1 or recipe.tp_overlap:
        return
    fault = "every layer waits for tp's collectives"
    overlapped = {"sequence_parallel": True, "tp_overlap": True}
    yield Proposal(fault, recipe=overlapped)
    if "tp_overlap" in problem.framework.needs or problem.framework.built_in:
        yield Proposal(fault, recipe=overlapped | {"compile": True})


@sizing_rule
def long_sequence(problem: Problem, recipe: Recipe) -> Proposals:
    """Trade tensor parallelism for context parallelism."""
    if problem.job.seq_len // recipe.cp >= LONG_SEQUENCE and recipe.tp % 2 == 0:
        fault = (
            f"at {problem.job.seq_len:,} tokens, splitting the sequence sends less than "
            "splitting the layers"
        )
        yield Proposal(fault, recipe={"tp": recipe.tp // 2, "cp": recipe.cp * 2})


@sizing_rule
def pipeline_bubble(problem: Problem, recipe: Recipe) -> Proposals:
    """Shrink the bubble with more chunks, more micro-batches or fewer stages."""
    if recipe.pp > 1:
        micro_batches = problem.accumulation_steps(recipe)
        fault = f"{recipe.pp} stages wait for each other over {micro_batches} micro-batches"
        yield from _other_values(fault, "vpp", (recipe.vpp * factor for factor in (2, 3, 4, 5)))
        yield from _other_values(fault, "micro_batch", divisors(recipe.micro_batch)[:-1])
        yield from _other_values(fault, "pp", divisors(recipe.pp)[:-1])


@sizing_rule
def uneven_stages(problem: Problem, recipe: Recipe) -> Proposals:
    """Use a number of stages that divides the layers."""
    layers = problem.model.layers
    if layers % recipe.pp and recipe.stage_layers is None:
        fault = f"{layers} layers do not split evenly over {recipe.pp} stages"
        yield from _other_values(fault, "pp", divisors(math.gcd(layers, problem.cluster.devices)))


@sizing_rule
def unlike_stages(problem: Problem, recipe: Recipe) -> Proposals:
    """Use a number of stages that gives each the same mix of a hybrid's blocks."""
    pattern = problem.model.layer_pattern
    if not pattern:
        return
    alike = math.gcd(*(pattern.count(letter) for letter in set(pattern)))
    if alike % recipe.pp:
        fault = f"{recipe.pp} stages cannot each have the same mix of model.layer_pattern's blocks"
        yield from _other_values(fault, "pp", divisors(math.gcd(alike, problem.cluster.devices)))


@sizing_rule
def needless_sharding(problem: Problem, recipe: Recipe) -> Proposals:
    """Shard less, or only within a node."""
    if recipe.zero >= 2:
        stage = changes_in_words(problem, recipe, ["zero"])
        fault = f"{stage} sends the model on every micro-batch, and less sharding fits"
        linked_peers = max(2, problem.cluster.linked_devices // recipe.tp)
        yield from _other_values(fault, "zero", range(recipe.zero))
        yield Proposal(fault, recipe={"shard_group": linked_peers})


@sizing_rule
def ep_across_nodes(problem: Problem, recipe: Recipe) -> Proposals:
    """Keep expert parallelism within the fast links, or send a token to each node only once."""
    linked = problem.cluster.linked_devices
    if recipe.ep > linked:
        fault = f"ep={recipe.ep} sends tokens beyond the {linked} devices with fast links"
        yield from _other_values(fault, "ep", divisors(recipe.ep)[:-1])
        yield Proposal(fault, recipe={"ep": linked, "pp": recipe.pp * recipe.ep // linked})
        if recipe.moe_dispatcher not in FUSED_DISPATCHERS:
            dispatcher = "hybridep" if problem.cluster.link_domain else "deepep"
            yield Proposal(fault, recipe={"moe_dispatcher": dispatcher})


@sizing_rule
def split_experts(problem: Problem, recipe: Recipe) -> Proposals:
    """Spread whole experts over the ranks, and do not split each."""
    if problem.model.experts and recipe.tp > recipe.ep:
        fault = f"tp={recipe.tp} cuts each expert into narrow matmuls"
        yield Proposal(fault, recipe={"ep": recipe.tp})


@sizing_rule
def expert_tile_padding(problem: Problem, recipe: Recipe) -> Proposals:
    """Give each expert more tokens, so that its last tile matters less."""
    model = problem.model
    if not model.experts or recipe.token_rounding:
        return
    sequence_shards = recipe.cp * min(recipe.tp, recipe.ep)
    routed_by_a_rank = recipe.micro_batch * problem.job.example_len / sequence_shards
    tokens = routed_by_a_rank * recipe.ep * model.experts_per_token / model.experts
    if tokens < 8 * TILE:
        wasted = TILE / (2 * tokens + TILE)
        fault = f"each expert gets {tokens:.0f} tokens, so padding to {TILE} wastes {wasted:.0%}"
        yield from _other_values(fault, "micro_batch", _larger_micro_batches(problem, recipe))
        yield from _other_values(fault, "ep", (2 * recipe.ep, 4 * recipe.ep, 8 * recipe.ep))


@sizing_rule
def needless_recompute(problem: Problem, recipe: Recipe) -> Proposals:
    """Recompute less."""
    if recipe.recompute != "none":
        checkpointing = changes_in_words(problem, recipe, ["recompute"])
        fault = f"{checkpointing} repeats more than memory needs"
        yield from _other_values(fault, "recompute", ("none", "attention", "selective"))
        yield from _other_values(fault, "recompute_share", (0.25, 0.5))


@sizing_rule
def slow_attention_kernel(problem: Problem, recipe: Recipe) -> Proposals:
    """Use a fused kernel, or one that is clearly faster on this device than the recipe's."""
    current = recipe.attention_kernel
    if current in ("flash1", "math"):
        kernel = changes_in_words(problem, recipe, ["attention_kernel"])
        yield Proposal(f"{kernel} is not the fastest", recipe={"attention_kernel": "flash"})
    elif faster := _clearly_faster_kernel(problem, recipe):
        fault = f"{faster} is a faster attention kernel on {problem.cluster.device}"
        package = package_of(faster, problem.framework)
        if package and problem.cluster.attention_packages is None:
            fault += f", if {package.name} is installed"
        is_usual = current in ("flash", "flash2")  # Most fine-tuning configs name flash2.
        yield Proposal(fault, recipe={"attention_kernel": faster}, is_for_plans=is_usual)


def _clearly_faster_kernel(problem: Problem, recipe: Recipe) -> str | None:
    """Return the fastest legal kernel, if its published rate is well above the recipe's."""
    if recipe.precision == "fp32":
        return None
    default_may_be_fast = default_varies(problem.framework) or torch_may_pick_cudnn(problem)
    if recipe.attention_kernel == "flash" and default_may_be_fast:
        return None
    dropout = has_dropout(problem)
    pools = problem.cluster.kinds

    def rates(kernel: str) -> list[KernelRate]:
        return [kernel_rate(kernel, problem.framework, pool, dropout=dropout) for pool in pools]

    def share(kernel: str) -> float:
        return min(rate.backward for rate in rates(kernel))

    legal = legal_values(problem, "attention_kernel", recipe.values, limited=True)
    candidates = [
        kernel
        for kernel in ("flash", *NAMED_KERNELS)
        if legal.allows(kernel)
        and not any(rate.is_assumed for rate in rates(kernel))
        and share(kernel) >= CLEARLY_FASTER * share(recipe.attention_kernel)
    ]
    return max(candidates, key=share, default=None)


@sizing_rule
def muon_balance(problem: Problem, recipe: Recipe) -> Proposals:
    """Deal out Muon's matrices by their cost, or stop where that pads Megatron's buffers."""
    if recipe.balanced_muon and problem.framework.sharding == "flat_buffers":
        fault = "each rank's shard of Muon's matrices is padded to the largest"
        yield Proposal(fault, recipe={"balanced_muon": False})
    elif recipe.optimizer == "muon" and not recipe.balanced_muon:
        fault = "Muon's matrices are not dealt out to the ranks by their cost"
        yield Proposal(fault, recipe={"balanced_muon": True})


@sizing_rule
def unfused_kernels(problem: Problem, recipe: Recipe) -> Proposals:
    """Fuse the small kernels."""
    for name in ("compile", "fused_norm", "fused_loss"):
        yield Proposal("small kernels each read and write whole tensors", recipe={name: True})


@sizing_rule
def low_precision_alignment(problem: Problem, recipe: Recipe) -> Proposals:
    """Pad the widths that keep a matrix from being quantised."""
    low_format = format_of(recipe.precision, recipe.scaling)
    if low_format is None:
        return
    expert_tp = expert_tp_size(recipe.tp, recipe.ep, recipe.expert_tp)
    padded = {}
    for name, shards in {
        "hidden": 1,
        "ffn_hidden": recipe.tp,
        "expert_ffn_hidden": expert_tp,
        "moe_latent": 1,
    }.items():
        size, multiple = getattr(problem.model, name) or 0, low_format.multiple * shards
        if size % multiple:
            padded[name] = round_up(size, multiple)
    fault = (
        f"layers stay 16-bit where a rank's {' or '.join(padded)} is not a multiple of "
        f"{low_format.multiple}"
    )
    yield Proposal(fault, model=padded)


@sizing_rule
def low_precision_overhead(problem: Problem, recipe: Recipe) -> Proposals:
    """Go back to 16 bits, if the casts cost more than the matmuls gain."""
    if format_of(recipe.precision, recipe.scaling) and not problem.emulates(recipe):
        fault = f"these matmuls are too small for {recipe.precision} to win back its casts"
        yield Proposal(fault, recipe={"precision": problem.cluster.default_precision})
