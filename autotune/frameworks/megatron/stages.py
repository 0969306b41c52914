"""Megatron has three ways to state uneven pipeline stages. Each is read as `recipe.stage_layers`.

They are a layout, the layers of the first and the last stage, and switches that count the embedding
or the loss as a layer.
"""

import re

from autotune.frameworks.megatron.keys import LAYOUT, Arguments, flag_of
from autotune.schema.errors import BadInput
from autotune.schema.stages import stages_text
from autotune.workload.partition import even_sizes

LAYOUT_ARGUMENT = "pipeline_model_parallel_layout"
END_STAGES = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
COUNTED_ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
WAYS = ((LAYOUT_ARGUMENT,), END_STAGES, COUNTED_ENDS)
UNEVEN_ARGUMENTS = tuple(name for way in WAYS for name in way)
MOST_LAYOUT_LETTERS = 2**14


def layout_chunks(layout: str) -> list[str]:
    """Return the letters of each chunk in a layout such as Et*3|(tt|)*29,m|L, where * repeats."""
    letters = layout.replace(",", "")
    for repeat in (r"\(([^)]+)\)\*(\d{1,6})", r"(.)\*(\d{1,6})"):
        added = sum(len(part) * int(count) for part, count in re.findall(repeat, letters))
        if added > MOST_LAYOUT_LETTERS:
            raise BadInput(f"--{LAYOUT} {layout} has over {MOST_LAYOUT_LETTERS:,} layers.")
        letters = re.sub(repeat, lambda match: match[1] * int(match[2]), letters)
    if not set(letters) <= set("EtmL|"):
        raise BadInput(
            f"--{LAYOUT} {layout} must be made of E, t, m and L, with | between stages, "
            "such as Et*3|(tt|)*2,tL."
        )
    return letters.split("|")


def stage_layers(arguments: Arguments) -> str | None:
    """Return the layers of each chunk, or None where Megatron's profile would split them so too."""
    if not any(map(arguments.get, UNEVEN_ARGUMENTS)) or not _is_readable(arguments):
        return None
    stated = [next(filter(arguments.get, way)) for way in WAYS if any(map(arguments.get, way))]
    if len(stated) > 1:
        raise BadInput(
            f"--{flag_of(stated[0])} and --{flag_of(stated[1])} exclude each other. Keep one."
        )
    layers, pp = arguments["num_layers"], arguments["pipeline_model_parallel_size"]
    vpp = arguments.get("virtual_pipeline_model_parallel_size") or 1
    sizes = chunk_sizes(arguments, layers, pp, vpp)
    if sizes is None:
        raise BadInput(
            f"With --{flag_of(stated[0])}, Megatron cannot deal out {layers} layers to {pp} "
            f"stages, of {vpp} chunks each. A layout must have all the layers, and a multiple of "
            f"{pp} parts. The other flags must leave a number of layers that divides evenly."
        )
    return uneven_text(sizes)


def uneven_text(sizes: list[int]) -> str | None:
    """Return the `stage_layers` of these chunks, which is None for the profile's own split."""
    return None if sizes == even_sizes(sum(sizes), len(sizes)) else stages_text(sizes)


def _is_readable(arguments: Arguments) -> bool:
    """Return whether the layers are known, and are counted as the model counts them."""
    is_hybrid = arguments.get("hybrid_layer_pattern") or arguments.get("hybrid_override_pattern")
    return bool(arguments.get("num_layers")) and not is_hybrid


def says_more_than_a_recipe(arguments: Arguments) -> bool:
    """Return whether `stage_layers` lacks something of the stages, such as where MTP lies."""
    if not _is_readable(arguments):
        return True
    layout = arguments.get(LAYOUT_ARGUMENT)
    return bool(layout) and "m" in "".join(layout_chunks(str(layout))[:-1])


def chunk_sizes(arguments: Arguments, layers: int, pp: int, vpp: int) -> list[int] | None:
    """Return the layers of each chunk in the model's order, or None if Megatron would refuse."""
    if layout := arguments.get(LAYOUT_ARGUMENT):
        sizes = [chunk.count("t") for chunk in layout_chunks(str(layout))]
    elif any(map(arguments.get, END_STAGES)):
        first, last = map(arguments.get, END_STAGES)
        sizes = _sizes_between_ends(first or 0, last or 0, layers, pp, vpp)
    else:
        embedding, loss = (int(bool(arguments.get(name))) for name in COUNTED_ENDS)
        sizes = [(layers + embedding + loss) // (pp * vpp)] * (pp * vpp)
        sizes[0] -= embedding
        sizes[-1] -= loss
    is_whole = len(sizes) == pp * vpp and sum(sizes) == layers and min(sizes) >= 0
    return sizes if is_whole else None


def _sizes_between_ends(first: int, last: int, layers: int, pp: int, vpp: int) -> list[int]:
    """Return the chunks where the first or last stage has so many layers. 0 leaves one open."""
    open_stages = pp - bool(first) - bool(last)
    stages = [(layers - first - last) // max(1, open_stages)] * pp
    stages[0] = first or stages[0]
    stages[-1] = last or stages[-1]
    return [stage // vpp for stage in stages] * vpp
