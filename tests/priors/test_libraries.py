"""The Trainer's memory under DDP, FSDP and DeepSpeed, mechanism by mechanism."""

import csv
import json

import pytest
from benchmark_sharding import CASES, MAX_ERROR, MODELS, compared, settings_of

from autotune.schema.units import GIB, MIB
from support.commands import in_process
from support.fine_tuning import environment
from support.requests import explained, memory_of
from support.tables import as_csv

LLAMA = "model=llama3-8b cluster=h100 framework=transformers job.seq_len=2048 job.global_batch=16"
SHARDED = f"{LLAMA} recipe.micro_batch=1 recipe.recompute=full recipe.zero=3"
PARAMETERS, ENDS = 8_030_261_248, 2 * 128256 * 4096
CASES_BY_NAME = {f"{case.library}: {case.name}": case for case in CASES}
FLAT_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn_hidden": "intermediate_size",
    "vocab": "vocab_size",
    "tied_embeddings": "tie_word_embeddings",
}
# The peaks in MiB that `scripts/benchmark_sharding.py` measured with the real libraries.
MEASURED_MIB = {
    "One process: QLoRA, upcast, no checkpointing": 46.6,
    "One process: LoRA on fp32": 46.4,
    "One process: LoRA on fp32, no checkpointing": 63.3,
    "DDP: Mixed BF16": 116.4,
    "DDP: LoRA on fp32": 41.8,
    "FSDP2: ZeRO-3, LoRA on fp32": 29.8,
    "FSDP1: ZeRO-3, pure BF16": 57.3,
    "FSDP1: ZeRO-2, no_sync": 91.2,
    "FSDP1: ZeRO-3, reentrant, LoRA": 20.4,
    "FSDP2: ZeRO-3, tied": 68.0,
    "FSDP2: ZeRO-3, no_sync, 4 ranks": 23.0,
    "FSDP2: ZeRO-2, LoRA": 21.2,
    "DeepSpeed: ZeRO-1, fp32 gradients": 106.3,
    "DeepSpeed: ZeRO-2": 63.8,
    "DeepSpeed: ZeRO-2, two buckets": 87.0,
    "DeepSpeed: ZeRO-2, offload": 40.8,
    "DeepSpeed: ZeRO-3, whole loading": 17.9,
    "DeepSpeed: ZeRO-3, large bucket": 61.9,
    "DeepSpeed: ZeRO-3, default limits, long rows": 76.8,
}


@pytest.mark.parametrize("name", MEASURED_MIB)
def test_the_peak_is_near_what_the_library_was_measured_to_hold(name):
    case = CASES_BY_NAME[name]
    flat = [f"model.{key}={MODELS[case.model][theirs]}" for key, theirs in FLAT_KEYS.items()]
    words = ["model=llama3-8b", "model.head_dim=32", "framework.activation_factor=1", *flat]
    peak_bytes = explained(" ".join(words + settings_of(case))).estimate.prediction.peak_bytes
    assert peak_bytes / MIB == pytest.approx(MEASURED_MIB[name], rel=0.02)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["FSDP2: ZeRO-2, no_sync", "DeepSpeed: ZeRO-2, two buckets"])
def test_the_installed_library_still_holds_that(name, tmp_path):
    environment("trl", tmp_path)  # It installs DeepSpeed if need be.
    ((_, measured_bytes, predicted_bytes),) = compared([CASES_BY_NAME[name]], tmp_path)
    assert predicted_bytes == pytest.approx(measured_bytes, rel=MAX_ERROR)


def allocated_bytes(words):
    by_category = memory_of(words)
    return sum(by_category.values()) - by_category["reserve"]


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_no_sync_keeps_whole_gradients(backend):
    words = f"{SHARDED} recipe.sharding_backend={backend}"
    deferred = allocated_bytes(f"{words} recipe.sync_each_batch=false")
    added_bytes = deferred - allocated_bytes(f"{words} recipe.sync_each_batch=true")
    # Whole gradients in 16 bits take the place of an eighth of them in fp32.
    assert added_bytes == pytest.approx(PARAMETERS * (2 - 4 / 8), rel=0.05)


def test_the_upcast_widens_the_embedding_and_the_head():
    def weights_bytes(upcast):
        return memory_of(f"{LLAMA} job.adapter=qlora recipe.zero=0 job.kbit_upcast={upcast}")[
            "weights"
        ]

    assert weights_bytes(True) - weights_bytes(False) == pytest.approx(2 * ENDS)


@pytest.mark.parametrize(
    "words",
    [
        "framework=transformers job.adapter=lora recipe.sharding_backend=deepspeed",
        "framework=megatron",
    ],
)
def test_a_model_that_is_loaded_whole_must_fit_before_it_is_sharded(words):
    job = "model=llama3-70b cluster=h100 cluster.devices=64 job.seq_len=2048 job.global_batch=64"
    recipe = "recipe.zero=3 recipe.tp=1 recipe.pp=1 recipe.micro_batch=1 recipe.recompute=full"

    def prediction(is_sharded):
        loading = f"recipe.sharded_loading={is_sharded}"
        return explained(f"{job} {recipe} {words} {loading}").estimate.prediction

    assert prediction(True).fit_probability > 0.9 > 0.1 > prediction(False).fit_probability
    assert prediction(False).peak_bytes == pytest.approx(2 * 70.6e9, rel=0.05)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "words",
    [
        "recipe.zero=0",
        "recipe.zero=3",
        "recipe.zero=0 job.adapter=lora",
        "recipe.zero=0 job.adapter=qlora job.kbit_upcast=true",
        "recipe.zero=3 job.adapter=lora job.lora_targets=[query,value]",
    ],
)
def test_a_flat_model_needs_as_much_as_its_config_json(words, tmp_path):
    sizes = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    words = f"{LLAMA} {words} framework.activation_factor=1 recipe.micro_batch=2"
    words += " recipe.recompute=none"
    read = words.replace("llama3-8b", str(tmp_path / "config.json"))
    assert memory_of(words)["activations"] == pytest.approx(
        memory_of(read)["activations"], rel=0.01
    )


def predicted_rows(folder, *changes):
    row = {"layers": 32, "hidden": 4096, "heads": 32, "ffn_hidden": 11008, "vocab": 32000}
    row |= {"framework": "hf-trainer", "seq_len": 4096, "precision": "bf16", "recompute": "full"}
    row |= {"zero": 3, "devices": 2, "micro_batch": 4, "global_batch": 8, "fused_loss": True}
    (folder / "runs.csv").write_text(as_csv(*(row | change for change in changes)))
    return list(csv.DictReader(in_process("predict", str(folder / "runs.csv")).stdout.splitlines()))


def test_a_row_under_fsdp1_is_taken_for_transformers_4(tmp_path):
    lora = {"device": "a100-80gb", "adapter": "lora"}
    rows = predicted_rows(
        tmp_path, *(lora | {"sharding_backend": name} for name in ("fsdp1", "fsdp2"))
    )
    fsdp1_gib, fsdp2_gib = (float(row["predicted_allocated_gib"]) for row in rows)
    # Its reentrant checkpointing keeps a gradient beside each layer's input.
    checkpoints_gib = 32 * 4 * 4096 * 4096 * 2 / GIB
    assert fsdp1_gib - fsdp2_gib == pytest.approx(checkpoints_gib, rel=0.25)


def test_a_row_that_offloads_may_have_had_a_larger_host_unless_it_says(tmp_path):
    offload = {"device": "rtx4090", "sharding_backend": "deepspeed", "offload": "parameters"}
    offload |= {"layers": 64}
    rows = predicted_rows(tmp_path, *(offload | {"host_memory_gib": gib} for gib in ("", 64)))
    unstated, small = (float(row["fit_probability"]) for row in rows)
    assert small < 0.1 < 0.5 < unstated
