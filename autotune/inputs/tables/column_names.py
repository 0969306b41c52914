"""Other people's names for a run table's columns.

A name that can mean only one column is read as that column. One that merely resembles a column is never guessed at.
"""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path

from autotune.inputs.tables.csv_file import CsvTable
from autotune.schema.errors import BadInput
from autotune.schema.recipe import EXTRA_PREFIX

# As Megatron, torchtitan, DeepSpeed and Hugging Face spell them. Case, spaces and punctuation do not matter.
SYNONYMS_BY_COLUMN = {
    "layers": "num_layers n_layers n_layer num_hidden_layers",
    "hidden": "hidden_size hidden_dim d_model n_embd",
    "heads": "num_heads n_heads n_head attention_heads num_attention_heads",
    "kv_heads": "num_kv_heads n_kv_heads key_value_heads num_key_value_heads num_query_groups",
    "head_dim": "head_size kv_channels",
    "ffn_hidden": "ffn_hidden_size ffn_dim intermediate_size d_ff",
    "vocab": "vocab_size vocabulary vocabulary_size",
    "tied_embeddings": "tie_embeddings tie_word_embeddings",
    "experts": "num_experts n_experts num_local_experts n_routed_experts num_moe_experts",
    "experts_per_token": "num_experts_per_tok num_experts_per_token moe_router_topk",
    "expert_ffn_hidden": "moe_intermediate_size moe_ffn_hidden_size",
    "seq_len": "seq_length sequence_len sequence_length max_seq_len max_seq_length context_length",
    "global_batch": "global_batch_size gbs",
    "lora_rank": "lora_r",
    "device": "gpu gpu_type gpu_name gpu_model device_type device_name accelerator",
    "devices": "gpus num_gpus n_gpus gpu_count num_devices n_devices device_count world_size",
    "devices_per_node": "gpus_per_node nproc_per_node",
    "dp": "dp_size dp_degree data_parallel data_parallel_size data_parallel_degree",
    "tp": "tp_size tp_degree tensor_parallel tensor_parallel_size tensor_parallel_degree tensor_model_parallel_size",
    "cp": "cp_size cp_degree context_parallel context_parallel_size context_parallel_degree",
    "pp": (
        "pp_size pp_degree pipeline_parallel pipeline_parallel_size pipeline_parallel_degree "
        "pipeline_model_parallel_size pipeline_stages"
    ),
    "ep": "ep_size ep_degree expert_parallel expert_parallel_size expert_parallel_degree expert_model_parallel_size",
    "vpp": "vpp_size virtual_pipeline_model_parallel_size num_virtual_stages_per_pipeline_rank",
    "pp_schedule": "pipeline_schedule pipeline_parallel_schedule",
    "micro_batch": (
        "micro_batch_size mbs per_device_train_batch_size per_device_batch_size train_micro_batch_size_per_gpu"
    ),
    "sequence_parallel": "sequence_parallelism enable_sequence_parallel",
    "tp_overlap": "tp_comm_overlap async_tp",
    "zero": "zero_stage zero_level",
    "recompute": "recomputation activation_recompute activation_checkpointing gradient_checkpointing",
    "compile": "compiled torch_compile",
    "step_time_s": "step_time_sec step_time_seconds seconds_per_step",
    "tokens_per_s_per_device": (
        "tokens_per_s_per_gpu tokens_per_sec_per_gpu tokens_per_second_per_gpu tokens_per_sec_per_device "
        "tokens_per_second_per_device tokens/s/gpu tokens/s/device tokens/sec/gpu"
    ),
}
SECTIONS = (
    "model",
    "job",
    "cluster",
    "recipe",
)  # a column may be named as its setting is: recipe.tp

# These say something about a column, but in other units, with other values, or with more than one meaning.
RELATED_BY_COLUMN = {
    "framework": "library trainer training_framework",
    "global_batch": "batch train_batch effective_batch",
    "micro_batch": "batch bs mb local_batch train_batch per_gpu_batch gradient_accumulation_steps accumulation_steps "
    "grad_accum grad_accum_steps micro_batches",
    "adapter": "lora qlora peft",
    "lora_targets": "target_modules lora_target_modules",
    "device_memory_gib": "gpu_memory vram",
    "tp": "model_parallel tensor_model_parallel",
    "pp": "pipeline pipeline_model_parallel",
    "vpp": "vp virtual_pipeline virtual_stages",
    "sequence_parallel": "sp seq_parallel",
    "offload": "offloading cpu_offload cpu_offloading offload_optimizer optimizer_offload offload_param",
    "zero": "fsdp sharding sharding_strategy zero1 zero2 zero3 zero_optimization deepspeed_stage distributed_optimizer",
    "attention_kernel": "attention attention_backend attn_implementation flash_attention flash_attn",
    "recompute": "ac checkpointing recompute_granularity recompute_activations checkpoint_activations grad_checkpoint "
    "grad_ckpt remat",
    "optimizer": "optim",
    "precision": "dtype torch_dtype mixed_precision bf16 fp16 fp8",
    "scaling": "fp8_recipe",
    "status": "oom outcome",
    "step_time_s": "step_time iteration_time iter_time time_per_step",
    "tokens_per_s_per_device": "throughput tokens_per_s tps wps",
    "peak_reserved_gib": "memory peak_memory peak_mem max_memory peak reserved max_memory_reserved",
    "peak_allocated_gib": "allocated max_memory_allocated",
}

# One of these anywhere in a name is worth a note, since these columns change a prediction most.
HINTS_BY_COLUMN = {
    "micro_batch": "micro microbatch mbs",
    "tp": "tp tensor",
    "pp": "pp pipe pipeline",
    "cp": "cp ulysses",
    "ep": "ep",
    "zero": "zero fsdp",
    "recompute": "recompute ac ckpt checkpointing",
}

# Words that leave a name's subject as it is, such as the last of zero_stage and of step_time_ms.
FILLER_WORDS = frozenset(
    {"num", "n", "number", "of", "use", "uses", "enable", "enabled", "is", "with"}
    | {
        "size",
        "degree",
        "count",
        "stage",
        "level",
        "mode",
        "type",
        "name",
        "policy",
        "method",
        "strategy",
    }
    | {"s", "ms", "sec", "second", "seconds", "gib", "gb", "mib", "mb", "bytes"}
)
# A table that has one column of a pair does not lack the other.
EITHER_OR = (
    ("step_time_s", "tokens_per_s_per_device"),
    ("peak_reserved_gib", "peak_allocated_gib"),
    ("devices", "dp"),
)
SHORTEST_MISSPELT = 4  # letters. Shorter words are one slip from too many others
SHORTEST_TWICE_MISSPELT = 11


def other_names(columns: Collection[str]) -> dict[str, str]:
    """Return the column that each of the other names stands for."""
    settings = {f"{section}.{column}": column for section in SECTIONS for column in columns}
    return settings | {
        name: column for column, names in SYNONYMS_BY_COLUMN.items() for name in names.split()
    }


def with_our_names(
    path: Path,
    table: CsvTable,
    columns: Collection[str],
    may_be_a_setting: Callable[[str, str], bool],
) -> CsvTable:
    """Return the table with its synonyms renamed, and with notes that say so.

    Raises BadInput if an unknown column resembles one that the table lacks, whose default would be priced in its place,
    and has a cell that `may_be_a_setting` of that column. Any other resemblance is only noted.
    """
    synonyms = other_names(columns)
    renamed = [synonyms.get(name, name) for name in table.columns]
    lacking = [column for column in columns if column not in renamed]
    for pair in EITHER_OR:
        if any(column in renamed for column in pair):
            lacking = [column for column in lacking if column not in pair]

    written_as: dict[str, str] = {}
    notes, doubts = [], []
    for index, (written, name, column) in enumerate(
        zip(table.header, table.columns, renamed, strict=True)
    ):
        written = written.strip()
        if name in synonyms and column not in table.columns:
            if column in written_as:
                raise BadInput(
                    f"{path} has {column} twice, as {written_as[column]} and as {written}. Keep one."
                )
            written_as[column] = written
        elif column not in columns and not column.startswith(EXTRA_PREFIX):
            meant = list(_columns_resembled(name, lacking))
            cells = {row[index].strip().lower() for row in table.rows} if meant else set()
            if any(may_be_a_setting(candidate, cell) for candidate in meant for cell in cells):
                doubts.append(f"{written} looks like {' or '.join(meant)}")
            elif meant := meant or _columns_hinted(name, lacking):
                notes.append(
                    f"The column {written} is not read. To have it used, give it as {' or '.join(meant)}."
                )
    if doubts:
        raise BadInput(
            f"In the header of {path}, {'; '.join(doubts)}. Such a column is not read, so a default would be priced. "
            "Rename it if it means the same. If not, add the column that it looks like, which may be empty."
        )
    if written_as:
        notes.insert(
            0,
            f"Read {', '.join(f'{written} as {column}' for column, written in written_as.items())}.",
        )
    return replace(table, columns=renamed, notes=tuple(notes))


def _columns_resembled(name: str, columns: Collection[str]) -> Iterator[str]:
    """Yield the columns that a header's name may have been meant for."""
    without_section = re.split(r"[./]", name)[-1]  # as in a tracker's params.tp or config/tp
    subjects = {_subject(name), _subject(without_section)} - {""}
    for column in columns:
        spellings = [column, *SYNONYMS_BY_COLUMN.get(column, "").split()]
        related = RELATED_BY_COLUMN.get(column, "").split()
        same_subject = any(_subject(spelling) in subjects for spelling in spellings + related)
        if same_subject or any(is_misspelling(name, spelling) for spelling in spellings):
            yield column


def _columns_hinted(name: str, columns: Collection[str]) -> list[str]:
    """Return the columns of which a header's name has a telling word."""
    words = set(re.findall(r"[a-z]+", name.lower()))
    return [
        column
        for column, hints in HINTS_BY_COLUMN.items()
        if column in columns and words & {*hints.split()}
    ]


def is_misspelling(word: str, right: str) -> bool:
    """Return whether a letter or two were dropped, added, changed or swapped to make the word from the right one."""
    word, right = _letters(word), _letters(right)
    if min(len(word), len(right)) < SHORTEST_MISSPELT:
        return False
    # Another first letter usually makes another word: dp_overlap is not tp_overlap, nor v_head_dim head_dim.
    if word[0] != right[0]:
        return word == right[1] + right[0] + right[2:]
    shared = sum(block.size for block in SequenceMatcher(None, word, right).get_matching_blocks())
    slips = max(len(word), len(right)) - shared
    return slips <= (2 if len(right) >= SHORTEST_TWICE_MISSPELT else 1)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _subject(name: str) -> str:
    """Return the name's telling words, in a fixed order."""
    words = re.findall(r"[a-z0-9]+", name.lower().replace("parallelism", "parallel"))
    return "".join(sorted(word for word in words if word not in FILLER_WORDS) or words)
