"""transformers' own model trains on real gloo ranks, and its traces and slices agree with that."""

import json
import site
import subprocess
from collections import Counter
from functools import partial

import pytest

from autotune.frameworks.legality import completed
from autotune.inputs.config.request import load_request
from autotune.priors.proxies.step_time import projected_step_s
from autotune.schema.run import Failure
from autotune.schema.trainer import TRANSFORMERS_ENTRIES
from support.fine_tuning import ROOT, STACKS
from support.ranks import Ranks, live_parameters

pytestmark = pytest.mark.heavy

SETTINGS = (
    "framework=transformers cluster=cpu cluster.devices=1 job.seq_len=32 job.global_batch=4 "
    "trainer.steps=3 recipe.precision=fp32 recipe.micro_batch=1"
)
LLAMA = "model=tiny model.layers=2 model.hidden=64 model.ffn_hidden=128 model.vocab=512"
TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "vocab_size": 512}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
CONFIGS = {
    "bert": TEXT,
    "t5": {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "vocab_size": 512},
    "vit": VISION,
    "llava": {
        "text_config": {"model_type": "llama", **TEXT},
        "vision_config": {"model_type": "clip_vision_model", **VISION},
        "image_token_index": 500,
    },
    "qwen2_vl": {
        "text_config": TEXT
        | {
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]},
        },
        "vision_config": {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
        "image_token_id": 500,
    },
}
DIT = {"_class_name": "DiTTransformer2DModel", "num_layers": 2, "sample_size": 8}
DIT |= {"num_attention_heads": 2, "attention_head_dim": 16}


@pytest.fixture(scope="module")
def workers():
    """Return warm ranks of this module's own, which have TRL and bitsandbytes."""
    subprocess.run([ROOT / "scripts/setup-stacks", "trl"], check=True)
    [packages] = (STACKS / "trl").glob("lib/*/site-packages")
    ranks = Ranks(2)
    for rank in range(2):
        ranks.call(partial(site.addsitedir, str(packages)), rank)
    yield ranks
    ranks.close()


def run_of(words):
    settings = dict(word.split("=", 1) for word in f"{SETTINGS} {words}".split())
    request = load_request([f"{key}={value}" for key, value in settings.items() if value])
    pinned = {field: axis[0] for field, axis in request.axes.items() if axis and len(axis) == 1}
    return request.run(completed(request.problem, pinned))


def trained(workers, run):
    outcome = workers.train(run, TRANSFORMERS_ENTRIES["entry"])
    assert outcome.status == "ok", outcome.traceback or outcome.message
    assert all(step.grad_norm > 0 for step in outcome.steps)
    return outcome


def reading(workers, run, key):
    *_, last = workers.events(run, TRANSFORMERS_ENTRIES[key], processes=1)[0]
    assert not isinstance(last, Failure), last.traceback or last.message
    return last


def assert_traces_the_real_peak(workers, run, tolerance=0.01):
    real_bytes = trained(workers, run).figures.peak_bytes
    trace = reading(workers, run, "trace_entry").fullest
    assert trace.peak_bytes == pytest.approx(real_bytes, rel=tolerance)
    return trace


def test_every_layout_trains_as_one_process_does(workers):
    job = f"{LLAMA} job.lengths=20,32"
    alone = trained(workers, run_of(f"{job} recipe.micro_batch=4"))
    ddp = trained(workers, run_of(f"{job} cluster.devices=2"))
    sharded = "cluster.devices=2 recipe.zero=3 recipe.recompute=full"
    fsdp = trained(workers, run_of(f"{job} {sharded}"))
    for outcome in (ddp, fsdp):
        for step, expected in zip(outcome.steps, alone.steps, strict=True):
            assert step.loss == pytest.approx(expected.loss, abs=1e-5)
            assert step.grad_norm == pytest.approx(expected.grad_norm, rel=1e-4)
    # Accelerate would have turned FSDP into DDP.
    assert fsdp.figures.peak_bytes < 0.7 * ddp.figures.peak_bytes


def test_a_run_over_the_memory_limit_is_an_oom_and_leaves_nothing_behind(workers):
    peak_bytes = trained(workers, run_of(LLAMA)).figures.peak_bytes
    too_small = run_of(f"{LLAMA} cluster.memory={peak_bytes - 1}B")
    assert workers.train(too_small, TRANSFORMERS_ENTRIES["entry"]).status == "oom"
    trained(workers, run_of(f"{LLAMA} cluster.memory={peak_bytes}B"))
    assert workers.call(live_parameters) == 0


@pytest.mark.parametrize(("zero", "syncs"), [(0, False), (3, True), (3, False)])
def test_a_trace_of_a_few_layers_has_the_peak_and_the_traffic_of_all(workers, zero, syncs):
    sharding = f"cluster.devices=2 recipe.zero={zero} recipe.sync_each_batch={syncs}"
    run = run_of(f"{LLAMA} model.layers=8 job.global_batch=8 {sharding}")
    sent_bytes = Counter()
    for collective in assert_traces_the_real_peak(workers, run).collectives:
        sent_bytes[collective.kind] += collective.calls * collective.size_bytes
    gradient_bytes = 4 * run.problem.model.parameters
    if zero:  # There are four micro-batches.
        assert sent_bytes["reduce_scatter"] == (4 if syncs else 1) * gradient_bytes
    else:
        assert sent_bytes == {"all_reduce": gradient_bytes}


def test_a_hybrid_with_experts_and_an_adapter_is_traced(workers):
    words = "model=qwen3.5-35b-a3b model.reduced=true job.adapter=lora recipe.precision=bf16"
    assert_traces_the_real_peak(workers, run_of(f"{words} job.global_batch=2"))


def test_a_loop_over_the_experts_trains_as_the_grouped_kernel_does(workers):
    job = "model=qwen3-30b-a3b model.reduced=true job.global_batch=2"
    grouped, loop = (
        trained(workers, run_of(f"{job} recipe.expert_kernel={kernel}"))
        for kernel in ("grouped", "loop")
    )
    assert loop.steps[-1].loss == pytest.approx(grouped.steps[-1].loss, abs=1e-4)
    assert loop.figures.peak_bytes != grouped.figures.peak_bytes
    assert_traces_the_real_peak(workers, run_of(f"{job} recipe.expert_kernel=loop"))


def test_a_slice_has_each_kind_of_layer_and_grows_with_the_depth(workers):
    words = f"{LLAMA} model.qk_norm=per_head model.sliding_window=8 cluster.devices=8"
    words += " job.global_batch=64 recipe.zero=3"
    run = run_of(f"{words} model.layers=40 model.full_attention_layers=10")
    measured = reading(workers, run, "slice_entry")
    assert len(measured.layers) == 2
    for part in measured.layers.values():
        assert part.trained == run.problem.model.stack.layers[0].parameters / 8
        second, last = ({one.kind for one in cost.collectives} for cost in part.passes[1:])
        assert (second, last) == ({"all_gather"}, {"all_gather", "reduce_scatter"})  # no_sync
    deeper = run_of(f"{words} model.layers=80 model.full_attention_layers=20")
    step_s, deeper_s = (
        projected_step_s(one.problem, one.recipe, [measured]) for one in (run, deeper)
    )
    assert 1.5 < deeper_s / step_s < 2


@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("bert", "job.lengths=20,32"),
        ("bert", "job.task=classify job.labels=3 job.adapter=lora job.lora_targets=query,value"),
        ("bert", "job.task=classify cluster.devices=2 recipe.zero=3"),
        ("t5", "job.source_len=24"),
        ("vit", "job.seq_len="),
        ("llava", "job.image_tokens=16 job.freeze_vision=true"),
        ("qwen2_vl", "job.image_tokens=12"),
        ("dit", "job.seq_len= recipe.recompute=full"),
    ],
)
def test_every_kind_of_model_trains_and_is_traced(workers, tmp_path, model_type, words):
    config = DIT if model_type == "dit" else {"model_type": model_type, **CONFIGS[model_type]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    # A trace does not count the inputs, which are a few percent of so small a model's peak.
    run = run_of(f"model={tmp_path} job.global_batch=2 {words}")
    assert_traces_the_real_peak(workers, run, tolerance=0.05)


def test_weights_that_fsdp_cannot_share_are_named_as_the_cause(workers, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", **TEXT}))
    run = run_of(f"model={tmp_path} cluster.devices=2 recipe.zero=3")
    outcome = workers.train(run, TRANSFORMERS_ENTRIES["entry"])
    assert outcome.status == "failed"
    assert "share a weight. Use recipe.zero=0" in outcome.message


def test_dpo_starts_at_its_reference_which_precomputing_spares(workers):
    full = trained(workers, run_of(f"{LLAMA} job.task=dpo"))
    scored = trained(workers, run_of(f"{LLAMA} job.task=dpo job.precompute_reference=true"))
    assert full.steps[0].loss == pytest.approx(0.6931, abs=1e-4)  # log 2, since both are one model
    reference_bytes = 4 * run_of(LLAMA).problem.model.parameters
    saved_bytes = full.figures.peak_bytes - scored.figures.peak_bytes
    assert saved_bytes == pytest.approx(reference_bytes, rel=0.02)


@pytest.mark.parametrize(
    "words",
    [
        "job.task=reward job.adapter=lora",
        "job.task=grpo job.prompt_len=28 job.kl_beta=0.04",
        # Without bitsandbytes in the driver, this request is for the built-in trainer.
        "job.adapter=qlora recipe.sync_each_batch=true",
        "job.adapter=qlora job.kbit_upcast=true recipe.precision=bf16",
    ],
)
def test_a_job_that_needs_trl_or_bitsandbytes_trains_and_is_sliced(workers, words):
    run = run_of(f"{LLAMA} {words}")
    trained(workers, run)
    [layer] = reading(workers, run, "slice_entry").layers.values()
    assert all(cost.time_s > 0 for cost in layer.passes)
