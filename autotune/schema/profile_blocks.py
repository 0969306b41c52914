"""Build the blocks that a profile describes: by formula where there is one, else as profiled."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from autotune.schema.adapters import target_name
from autotune.schema.errors import BadInput
from autotune.schema.framework import ModelCode
from autotune.schema.model_blocks import block_of, flat_stack
from autotune.schema.profile import (
    BlockRecord,
    FormulaRecord,
    LayerRecord,
    Modes,
    Profile,
    parse_profile,
)
from autotune.workload.blocks.block import Block
from autotune.workload.blocks.embedding import Embedding, Head
from autotune.workload.blocks.experts import EXPERTS_PATH
from autotune.workload.blocks.norms import Norms
from autotune.workload.blocks.profiled import Growth, Profiled, Work
from autotune.workload.matrices import Matrix
from autotune.workload.measured import Adaptable, AttentionCall, ByMode, Measured, TokenBytes
from autotune.workload.profiled_layer import Eager, ProfiledLayer
from autotune.workload.stack import Layer, Stack
from autotune.workload.towers import Tower

if TYPE_CHECKING:
    from autotune.schema.model import Model

NORMS = "N"
"""The letter of a layer's norms and residual sums, which no `layer_pattern` has."""
SHARED_KEYS = ("hidden", "norm", "learned_positions")
# A block's keys are laid over these, which are the least that makes a valid model.
SMALLEST_MODEL: dict[str, Any] = {
    "layers": 1,
    "heads": 1,
    "kv_heads": 1,
    "head_dim": 2,
    "ffn_hidden": 1,
    "vocab": 1,
}


def stack_of(model: "Model", model_code: ModelCode) -> Stack:
    """Return the blocks of a model that has a profile, as they are when that code runs them."""
    assert model.profile is not None
    profile = model.profiled
    if profile and (model.architecture or model_code == "transformers"):
        return profiled_stack(profile)
    if model.architecture:
        raise BadInput(
            f"{model.name} is a {model.architecture}, whose sizes change only with its config.json."
        )
    # Its towers stay as they were read, even beside a language model of other sizes.
    return _beside_towers(flat_stack(model), parse_profile(model.profile))


@lru_cache(maxsize=64)
def profiled_stack(profile: Profile) -> Stack:
    """Return the stack, with exactly the parameters that the library counted."""
    hidden, record = profile.keys["hidden"], profile.head
    kinds = {kind: _layer(profile, profile.layer_kinds[kind]) for kind in set(profile.layers)}
    head = Head(
        vocab=record["vocab"],
        hidden=record["width"],
        tied=record["tied"],
        measured_bytes=_by_mode(record["saved_bytes"]),
        measured_bytes_per_logit=_by_mode(record["bytes_per_logit"]),
    )
    # An embedding that is narrower than the stream counts as fewer, wider rows.
    embedding = Embedding(
        vocab=profile.embedding_elements // hidden,
        hidden=hidden,
        measured_bytes=_by_mode(record["input_bytes"]),
    )
    stack = Stack(
        embedding=embedding,
        layers=tuple(kinds[kind] for kind in profile.layers),
        head=head,
        tower_layers=_tower_layers(profile),
    )
    others = profile.parameters - stack.parameters
    return replace(stack, embedding=replace(embedding, other_parameters=others))


def formula_block(formula: FormulaRecord, model_keys: Mapping[str, Any]) -> Block:
    """Return a recognised block of a model that has these keys."""
    from autotune.schema.model import Model  # which imports this module

    shared = {key: model_keys[key] for key in SHARED_KEYS if key in model_keys}
    letter, keys = formula["letter"], formula["keys"]
    if letter == NORMS:
        return Norms(hidden=shared["hidden"], norm=shared.get("norm", "rmsnorm"), **keys)
    one_block = Model(**SMALLEST_MODEL | shared | keys, layer_pattern=letter)
    return block_of(one_block, letter, formula["window"])


@lru_cache(maxsize=64)
def _beside_towers(stack: Stack, profile: Profile) -> Stack:
    return replace(stack, tower_layers=_tower_layers(profile)) if profile.towers else stack


def _tower_layers(profile: Profile) -> tuple[Layer, ...]:
    layers: list[Layer] = []
    for record in profile.towers:
        tower = Tower(
            name=record["name"],
            reads=record["reads"],
            hidden=record["hidden"],
            patches_per_token=record["patches_per_token"],
            fixed_len=record["fixed_len"],
        )
        kinds = {
            kind: _layer(profile, profile.layer_kinds[kind], tower) for kind in record["layers"]
        }
        layers += [kinds[kind] for kind in record["layers"]]
        # Its patch embedding and its projector count only by their weights.
        ends = Profiled(name=tower.name, parameter_count=record["other_parameters"])
        layers.append(Layer((ends,), tower))
    return tuple(layers)


def _layer(profile: Profile, record: LayerRecord, tower: Tower | None = None) -> Layer:
    blocks: list[Block] = []
    eager: list[Eager | None] = []
    for block in record["blocks"]:
        formula = block["formula"]
        if formula is None:
            blocks.append(_profiled_block(block, f"{tower.name}." if tower else ""))
            eager.append(None)
            continue
        blocks.append(formula_block(formula, profile.keys))
        measured = _measured(block, blocks[-1].matrices)
        has_run = record["input_bytes"] is not None
        eager.append(Eager(measured, formula["has_gpu_kernel"]) if has_run else None)
    return ProfiledLayer(
        blocks=tuple(blocks),
        tower=tower,
        eager=tuple(eager),
        parameter_count=sum(block["parameters"] for block in record["blocks"]),
        measured_input_bytes=_by_mode(record["input_bytes"]),
        measured_cast_parameters=record["cast_parameters"],
    )


def _profiled_block(record: BlockRecord, prefix: str) -> Profiled:
    matrices = {
        prefix + path: Matrix(*sides, "inputs" if sides[0] > sides[1] else "outputs")
        for path, sides in record["linears"].items()
    }
    figures = record["figures"]
    return Profiled(
        name=record["name"],
        linears=tuple(matrices.items()),
        parameter_count=record["parameters"],
        work=Work(
            weight_flops=Growth(*figures["weight_flops"]),
            mixing_flops=Growth(*figures["mixing_flops"]),
            moved_bytes=Growth(*figures["moved_bytes"]),
            operators=Growth(*figures["operators"]),
        ),
        measured=_measured(record, matrices),
    )


def _measured(record: BlockRecord, matrices: Mapping[str, Matrix]) -> Measured:
    figures, linears = record["figures"], []
    names = {target_name(path) for path in record["linears"]}
    # A linear layer with a name of its own, such as a fused one, stands for the other matrices.
    unnamed = tuple(path for path in matrices if target_name(path) not in (*names, EXPERTS_PATH))
    for path, (inputs, outputs) in record["linears"].items():
        paths = tuple(own for own in matrices if target_name(own) == target_name(path)) or unnamed
        linears.append(Adaptable(paths, inputs, outputs, path in figures["new_inputs"]))
    return Measured(
        saved_bytes=TokenBytes(*(ByMode(*modes) for modes in figures["saved_bytes"])),
        transient_bytes=TokenBytes(*(ByMode(*modes) for modes in figures["transient_bytes"])),
        attention=tuple(AttentionCall(**call) for call in figures["attention"]),
        linears=tuple(linears),
    )


def _by_mode(modes: Modes | None) -> ByMode | None:
    return None if modes is None else ByMode(*modes)
