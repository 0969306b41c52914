"""Write a recipe's pipeline stages in the way that the user's command states its own."""

from autotune.frameworks.megatron.hybrid import MTP_SEPARATOR, OLDER_PATTERN, PATTERN
from autotune.frameworks.megatron.keys import LAYOUT, VIRTUAL_STAGES, Arguments, Flags, flag_of
from autotune.frameworks.megatron.stages import (
    COUNTED_ENDS,
    END_STAGES,
    UNEVEN_ARGUMENTS,
    chunk_sizes,
)
from autotune.inputs.commands.megatron.flags import MegatronFlags
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

LAYERS_PER_CHUNK = "num-layers-per-virtual-pipeline-stage"
UNEVEN_FLAGS = tuple(map(flag_of, UNEVEN_ARGUMENTS))
CHUNK_FLAGS = (LAYERS_PER_CHUNK, VIRTUAL_STAGES, *UNEVEN_FLAGS)


def with_own_stage_flags(
    values: Flags, problem: Problem, recipe: Recipe, flags: MegatronFlags
) -> Flags:
    """Return an export's flags, with its stages spelt as in the command wherever that can be."""
    values = dict(values)
    if PATTERN in values:
        # The user's own blocks for multi-token prediction stay as they are.
        flag = OLDER_PATTERN if flags.has(OLDER_PATTERN) else PATTERN
        main = str(values.pop(PATTERN)).partition(MTP_SEPARATOR)[0]
        _, separator, depths = str(flags.value_of(flag)).partition(MTP_SEPARATOR)
        values[flag] = main + separator + depths
        return values

    sizes = [len(chunk) for chunk in problem.chunks(recipe)]
    if values.get(LAYOUT) and not flags.has(LAYOUT):
        for arguments in _ways_without_a_layout(sizes, recipe.pp, flags):
            if chunk_sizes(arguments, sum(sizes), recipe.pp, recipe.vpp) == sizes:
                values |= {flag_of(name): value for name, value in arguments.items()}
                values |= {LAYOUT: None, VIRTUAL_STAGES: recipe.vpp if recipe.vpp > 1 else None}
                break

    prefers_layers = flags.has(LAYERS_PER_CHUNK) or not flags.exists(VIRTUAL_STAGES)
    has_end_stages = any(values.get(flag_of(name)) for name in END_STAGES)
    if values.get(VIRTUAL_STAGES) and prefers_layers and not has_end_stages:
        del values[VIRTUAL_STAGES]
        counted_ends = sum(bool(values.get(flag_of(name))) for name in COUNTED_ENDS)
        values[LAYERS_PER_CHUNK] = (sum(sizes) + counted_ends) // len(sizes)
    return values


def _ways_without_a_layout(sizes: list[int], pp: int, flags: MegatronFlags) -> list[Arguments]:
    """Return the arguments that may give these chunks, with the least changed first."""
    ends = dict(zip(END_STAGES, (sum(sizes[::pp]), sum(sizes[pp - 1 :: pp])), strict=True))
    own_ends = {name: layers for name, layers in ends.items() if flags.has(flag_of(name))}
    ways: list[Arguments] = [{name: True for name in COUNTED_ENDS if flags.has(flag_of(name))}]
    if all(ends.values()) and (own_ends or not flags.exists(LAYOUT)):
        ways += [own_ends, ends]
    return ways
