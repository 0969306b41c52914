"""Megatron's tuning knobs and uneven stages are read from a command, searched, and edited in it."""

import pytest

from autotune.frameworks.legality import check_exportable, completed
from autotune.inputs.config.request import load_request
from autotune.planning.plan import plan
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.uncertainty import SAFE
from autotune.schema.errors import BadInput
from support.launches import LLAMA_FLAGS, TORCHRUN, Tuning
from support.requests import problem_of

LLAMA = (
    f"{TORCHRUN} pretrain_gpt.py {LLAMA_FLAGS} --micro-batch-size 1 --global-batch-size 128 "
    "--use-distributed-optimizer"
)
PIPELINED = f"{LLAMA} --pipeline-model-parallel-size 4"
EXPERTS = f"{LLAMA} --num-experts 16 --moe-ffn-hidden-size 1024 --expert-model-parallel-size 8"
AWARE = f"{LLAMA} --use-precision-aware-optimizer"
ENDS = f"{PIPELINED} --decoder-first-pipeline-num-layers 8 --decoder-last-pipeline-num-layers 6"
COUNTED = (
    f"{PIPELINED} --num-layers 31 --account-for-embedding-in-pipeline-split "
    "--num-layers-per-virtual-pipeline-stage 4"
)
DEEPSEEK_V3_SETTINGS = (
    "model=deepseek-v3 cluster=h100 cluster.devices=1024 framework=megatron job.seq_len=4096 "
    "job.global_batch=8192 recipe.tp=2 recipe.pp=8 recipe.vpp=4 recipe.ep=64 recipe.precision=fp8 "
    "recipe.grad_dtype=bf16 recipe.recompute_modules=mla_up_proj+mlp"
)
DEEPSEEK_V3_COMMAND = """
    torchrun --nnodes 128 --nproc-per-node 8 pretrain_gpt.py --num-layers 61 --hidden-size 7168
    --ffn-hidden-size 18432 --num-attention-heads 128 --kv-channels 128 --multi-latent-attention
    --q-lora-rank 1536 --kv-lora-rank 512 --qk-head-dim 128 --qk-pos-emb-head-dim 64
    --v-head-dim 128 --qk-layernorm --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --untie-embeddings-and-output-weights --vocab-size 129280
    --attention-dropout 0.0 --hidden-dropout 0.0 --num-experts 256 --moe-router-topk 8
    --moe-layer-freq '[0]*3+[1]*58' --moe-ffn-hidden-size 2048 --moe-router-score-function sigmoid
    --moe-shared-expert-intermediate-size 2048 --moe-router-num-groups 8 --moe-router-group-topk 4
    --mtp-num-layers 1 --seq-length 4096 --micro-batch-size 1 --global-batch-size 8192
    --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 8
    --pipeline-model-parallel-layout 'Et|(tt|)*30mL' --expert-model-parallel-size 64
    --expert-tensor-parallel-size 1 --use-distributed-optimizer --overlap-grad-reduce
    --overlap-param-gather --moe-token-dispatcher-type flex --moe-enable-deepep
    --overlap-moe-expert-parallel-comm --delay-wgrad-compute --bf16 --grad-reduce-in-bf16
    --fp8-format e4m3 --fp8-recipe blockwise --fp8-param-gather --use-precision-aware-optimizer
    --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 --cross-entropy-loss-fusion
    --recompute-granularity selective --recompute-modules mla_up_proj mlp
"""


def assert_runs(problem, recipe):
    check_exportable(problem, recipe)
    assert estimate_recipes(problem, Recipes.of([recipe])).fit_probability[0] >= SAFE


def test_nvidias_deepseek_v3_layout_is_legal_and_fits():
    request = load_request(DEEPSEEK_V3_SETTINGS.split())
    stated = {field: axis[0] for field, axis in request.axes.items() if axis}

    assert_runs(request.problem, completed(request.problem, stated, checked=True))


def test_llama_70b_fits_gb200s_under_fsdp_if_only_some_layers_offload():
    problem = problem_of(
        "model=llama3-70b cluster=gb200 cluster.devices=64 framework=megatron-bridge "
        "job.seq_len=8192 job.global_batch=256"
    )
    layout = {"micro_batch": 2, "zero": 3, "precision": "fp8"}
    offloads = [{}, {"offload": "activations", "offload_share": 0.5}, {"offload": "activations"}]
    recipes = Recipes.of([completed(problem, layout | offload) for offload in offloads])

    none, half, whole = estimate_recipes(problem, recipes).fit_probability

    assert max(none, whole) < 0.1 < half  # All of them would overflow the host.


def test_it_is_read_from_a_command_with_all_its_knobs():
    tuning = Tuning(DEEPSEEK_V3_COMMAND)

    assert tuning.baseline.label == (
        "mb1 tp2+sp pp8x4 ep64 deepep moe-overlap zero1 recompute-selective "
        "(mla_up_proj+mlp) fused-loss bf16-grads precision-aware bf16-state fp8-blockwise "
        "fp8-gather"
    )
    kept = {"delay_wgrad_compute", "moe_enable_deepep", "mtp_num_layers"}
    assert tuning.request.kept.arguments.keys() == kept
    assert "delay_wgrad_compute" in tuning.notes and "mtp_num_layers" not in tuning.notes
    assert_runs(tuning.problem, tuning.baseline)
    assert tuning.edits(micro_batch=2) == {"--micro-batch-size": (1, 2)}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (AWARE, {"precision_aware_optimizer": True, "optimizer_state_dtype": "fp32"}),
        (f"{AWARE} --exp-avg-dtype fp8 --exp-avg-sq-dtype bf16", {"optimizer_state_dtype": "bf16"}),
        (
            f"{AWARE} --optimizer-cpu-offload --optimizer-offload-fraction 0.4",
            {"offload": "optimizer", "offload_share": 0.4, "precision_aware_optimizer": False},
        ),
        (f"{AWARE} --optimizer-cpu-offload --optimizer-offload-fraction 0", {"offload": "none"}),
        (f"{LLAMA} --cpu-offloading-num-layers 12", {"offload_share": 0.375}),
        (ENDS, {"stage_layers": "8/9/9/6"}),
        (
            f"{PIPELINED} --decoder-last-pipeline-num-layers 2 "
            "--num-virtual-stages-per-pipeline-rank 2",
            {"stage_layers": "5/5/5/1/5/5/5/1"},
        ),
        (f"{PIPELINED} --decoder-first-pipeline-num-layers 8", {"stage_layers": None}),
        (COUNTED, {"stage_layers": "3/4/4/4/4/4/4/4", "vpp": 2}),
        (
            f"{PIPELINED} --pipeline-model-parallel-layout 'Et*5|(t*9|)*2,t*9L'",
            {"stage_layers": "5/9/9/9"},
        ),
        (
            f"{ENDS} --recompute-granularity full --recompute-method block "
            "--recompute-num-layers 7",
            {"stage_recompute": "7/7/7/6", "recompute_share": 1},
        ),
    ],
)
def test_a_knob_is_read_and_stays_as_it_is_when_another_changes(command, expected):
    tuning = Tuning(command)
    assert expected.items() <= tuning.baseline.values.items()
    assert tuning.edits(micro_batch=2) == {"--micro-batch-size": (1, 2)}


@pytest.mark.parametrize(
    ("command", "changes", "expected"),
    [
        (
            LLAMA,
            {"optimizer_state_dtype": "bf16"},
            {"use-precision-aware-optimizer": True}
            | {"exp-avg-dtype": "bf16", "exp-avg-sq-dtype": "bf16"},
        ),
        (AWARE, {"precision_aware_optimizer": False}, {"use-precision-aware-optimizer": False}),
        (
            f"{AWARE} --optimizer-cpu-offload",
            {"offload_share": 0.5},
            {"optimizer-offload-fraction": 0.5},
        ),
        (
            f"{LLAMA} --cpu-offloading-num-layers 12",
            {"offload_share": 0.5},
            {"cpu-offloading-num-layers": 16},
        ),
        (LLAMA, {"grad_dtype": "bf16"}, {"grad-reduce-in-bf16": True}),
        (
            ENDS,
            {"stage_layers": "7/9/9/7"},
            {"decoder-first-pipeline-num-layers": 7, "decoder-last-pipeline-num-layers": 7},
        ),
        (
            ENDS,
            {"stage_layers": "7/8/9/8"},
            {"pipeline-model-parallel-layout": "Et*7|t*8|t*9|t*8L"}
            | dict.fromkeys(f"decoder-{end}-pipeline-num-layers" for end in ("first", "last")),
        ),
        (
            COUNTED,
            {"vpp": 1, "stage_layers": "7/8/8/8"},
            {"num-layers-per-virtual-pipeline-stage": None},
        ),
        (
            f"{EXPERTS} --moe-expert-capacity-factor 1.0",
            {"cuda_graphs": True},
            {"cuda-graph-impl": "transformer_engine", "te-rng-tracker": True}
            | {"cuda-graph-modules": ["attn", "moe_router"], "NCCL_GRAPH_REGISTER": "0"},
        ),
        (
            f"CUDA_DEVICE_MAX_CONNECTIONS=1 {EXPERTS}",
            {"moe_overlap": True},
            {"overlap-moe-expert-parallel-comm": True, "CUDA_DEVICE_MAX_CONNECTIONS": "32"},
        ),
    ],
)
def test_an_edit_of_a_knob_changes_nothing_else(command, changes, expected):
    edits = Tuning(command).edits(**changes)
    assert {key.removeprefix("--"): new for key, (_, new) in edits.items()} == expected


def test_a_hybrids_uneven_pattern_is_its_stage_layers():
    tuning = Tuning(
        f"{TORCHRUN} pretrain_hybrid.py --hybrid-layer-pattern 'M-M-M-|*-' --hidden-size 1024 "
        "--num-attention-heads 16 --squared-relu --vocab-size 32000 --seq-length 1024 --bf16 "
        "--micro-batch-size 1 --global-batch-size 64 --pipeline-model-parallel-size 2"
    )
    assert tuning.baseline.stage_layers == "6/2"
    assert tuning.edits(stage_layers="5/3")["--hybrid-layer-pattern"][1] == "M-M-M|-*-"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--decoder-first-pipeline-num-layers 7", "cannot deal out 32 layers to 4 stages"),
        ("--pipeline-model-parallel-layout 'Et*16|t*16L'", "a multiple of 4 parts"),
        ("--pipeline-model-parallel-layout 'Ex|t|t|L'", "must be made of E, t, m and L"),
        ("--pipeline-model-parallel-layout '(t*999999|)*999'", "has over 16,384 layers"),
        (
            "--decoder-last-pipeline-num-layers 2 --account-for-loss-in-pipeline-split",
            "exclude each other",
        ),
    ],
)
def test_stages_that_megatron_would_refuse_are_refused(flags, message):
    with pytest.raises(BadInput, match=message):
        Tuning(f"{PIPELINED} {flags}")


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--fp8-format hybrid", {"recompute_modules": "moe_act"}),
        ("--fp8-format hybrid", {"recompute": "full", "moe_overlap": True}),
        (
            "--moe-expert-capacity-factor 1.0 --moe-pad-expert-input-to-capacity",
            {"moe_dispatcher": "deepep"},
        ),
    ],
)
def test_a_knob_that_the_commands_other_flags_forbid_is_illegal(flags, changes):
    Tuning(EXPERTS).draft(**changes)
    tuning = Tuning(f"{EXPERTS} {flags}")
    assert "Not searched" in tuning.notes
    with pytest.raises(BadInput, match="is illegal"):
        tuning.draft(**changes)


@pytest.mark.parametrize(
    ("command", "field", "value", "flag"),
    [
        (EXPERTS, "recompute_modules", "moe_act", "--recompute-modules"),
        (EXPERTS, "expert_tp", 2, "--expert-tensor-parallel-size"),
        (PIPELINED, "stage_layers", "7/9/9/7", "--pipeline-model-parallel-layout"),
        (LLAMA, "shard_group", 8, "--num-distributed-optimizer-instances"),
    ],
)
def test_a_pinned_knob_is_an_edit_and_does_not_pass_for_the_commands_own(
    command, field, value, flag
):
    tuning = Tuning(command, f"recipe.{field}={value}")
    assert tuning.baseline == Tuning(command).baseline
    assert flag in tuning.edits(**{field: value})


@pytest.mark.parametrize("dtypes", ["bf16", "fp32,bf16"])
def test_narrow_moments_bring_the_precision_aware_optimizer_that_they_need(dtypes):
    tuning = Tuning(LLAMA, f"parallelism=none recipe.optimizer_state_dtype={dtypes}")
    planned = plan([tuning.request])
    assert not [note for note in planned.notes if "optimizer_state_dtype" in note]
    if dtypes == "bf16":
        edited = {edit.key for edit in tuning.draft(planned.answers[0].recipe).edits}
        assert edited >= {"--exp-avg-dtype", "--use-precision-aware-optimizer"}
