"""A Megatron-LM command is read from its flags, and edited only where its recipe changes."""

import shlex
from dataclasses import replace

import pytest

from autotune.frameworks.megatron.kept import USUAL, unsuited_settings
from autotune.frameworks.megatron.keys import flag_of
from autotune.frameworks.megatron.target import TARGET
from autotune.inputs.commands.megatron.arguments import DEFAULTS
from autotune.inputs.commands.megatron.stack import MegatronStack
from autotune.inputs.commands.words import flag_values, parse_command
from autotune.inputs.config.baseline import read_baseline, stated_recipe
from autotune.schema.errors import BadInput
from autotune.schema.recipe import as_typed
from support.exports import run_parser
from support.launches import LLAMA_FLAGS, TORCHRUN, Tuning, launch_of
from support.requests import problem_of

DENSE = f"{TORCHRUN} pretrain_gpt.py {LLAMA_FLAGS} --micro-batch-size 1"
BATCHED = f"{DENSE} --global-batch-size 128"
TRACES = (
    "--save out --load out --save-interval 2 --eval-iters 10 --eval-interval 2 --log-interval 50 "
    "--tensorboard-dir board --wandb-project mine --wandb-exp-name run --log-progress"
)
INTERLEAVED = (
    f"CUDA_DEVICE_MAX_CONNECTIONS=1 {BATCHED} --tensor-model-parallel-size 2 --sequence-parallel "
    "--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 2 "
    "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather "
    f"--recompute-activations {TRACES}"
)
EXPERTS = (
    f"{BATCHED} --num-experts 16 --moe-ffn-hidden-size 1024 --moe-layer-freq '([0]*2+[1]*30)' "
    "--expert-model-parallel-size 8 --pipeline-model-parallel-size 2 --use-distributed-optimizer "
    "--decoder-last-pipeline-num-layers 14 --moe-token-dispatcher-type flex "
    "--moe-router-dtype fp32 --use-precision-aware-optimizer --exp-avg-dtype bf16 "
    "--recompute-granularity selective --recompute-modules moe_act layernorm "
    "--optimizer-cpu-offload --optimizer-offload-fraction 0.25 --no-rope-fusion --manual-gc"
)
FP8 = (
    f"{BATCHED} --fp8-format hybrid --fp8-amax-history-len 1024 --fp8-param-gather "
    "--use-distributed-optimizer --cuda-graph-impl transformer_engine --cuda-graph-modules attn "
    "--attention-backend flash --sequence-parallel --grad-reduce-in-bf16"
)
DISPATCHED = (
    f"{BATCHED} --num-experts 16 --moe-ffn-hidden-size 1024 --expert-model-parallel-size 4 "
    "--tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer "
    "--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep --overlap-grad-reduce "
    "--overlap-moe-expert-parallel-comm --cross-entropy-loss-fusion --cross-entropy-fusion-impl te"
)
GPT = (
    f"{TORCHRUN} pretrain_gpt.py --num-layers 24 --hidden-size 1024 --num-attention-heads 16 "
    "--seq-length 2048 --max-position-embeddings 2048 --micro-batch-size 4 --fp16 --lr 1e-4 "
    "--train-iters 10 --mock-data --tokenizer-type NullTokenizer --vocab-size 50257"
)


def reading_of(command):
    return MegatronStack(parse_command(shlex.split(command))).read()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (DENSE, True),
        ("python -m mine.train --tensor-model-parallel-size=2", True),
        ("megatron sft --tensor_model_parallel_size 2", False),
        ("python train.py --micro-batch-size 2 --num-layers 4", False),
        ("bash missing.sh", False),
    ],
)
def test_megatron_is_told_from_other_commands(command, expected):
    assert MegatronStack.recognises(parse_command(shlex.split(command))) == expected


def test_the_flags_give_the_model_the_job_and_the_recipe():
    tuning = Tuning(INTERLEAVED)
    job = tuning.problem.job
    assert (
        tuning.problem.model.parameters
        == problem_of("model=llama3-8b cluster=h100").model.parameters
    )
    assert (job.seq_len, job.global_batch, job.learning_rate, job.seed) == (4096, 128, 2e-5, 7)
    assert (job.tokens, tuning.problem.cluster.devices) == (1000 * 128 * 4096, 16)
    assert tuning.baseline.label == "mb1 tp2+sp pp4x4 zero1 recompute-attention bf16"
    assert "No estimate" not in tuning.notes


def test_a_hybrids_pattern_gives_its_blocks_and_is_edited_for_other_stages():
    tuning = Tuning(
        f"{TORCHRUN} pretrain_hybrid.py --hybrid-layer-pattern 'M-|G-|M-|*-/*-' --hidden-size 1024 "
        "--num-attention-heads 16 --mamba-state-dim 64 --squared-relu --vocab-size 32000 "
        "--position-embedding-type none --seq-length 1024 --micro-batch-size 1 --bf16 "
        "--global-batch-size 64 --pipeline-model-parallel-size 2"
    )
    model = tuning.problem.model
    assert (model.layer_pattern, model.layers, model.mtp_layers) == ("M-D-M-*-", 8, 1)
    assert (model.mamba_heads, model.mamba_state, model.delta_value_heads) == (32, 64, 32)
    assert (model.activation, model.rope_share, tuning.baseline.vpp) == ("relu2", 0, 2)
    assert tuning.edits(vpp=1, pp_schedule="1f1b") == {
        "--hybrid-layer-pattern": ("M-|G-|M-|*-/*-", "M-G-|M-*-/*-")
    }


def test_what_is_not_stated_has_megatrons_default():
    tuning = Tuning(GPT)
    model = tuning.problem.model
    assert (model.ffn_hidden, model.norm, model.learned_positions) == (4096, "layernorm", 2048)
    assert model.parameters == 354_823_168 + 1024 * 1024  # GPT-2 medium, with twice its positions
    assert (tuning.problem.job.global_batch, tuning.baseline.grad_dtype) == (4 * 16, "fp16")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (BATCHED, {"dp_overlap": False, "cuda_graphs": False, "loss_kernel": None}),
        (INTERLEAVED, {"dp_overlap": True, "recompute_modules": None}),
        (EXPERTS, {"moe_dispatcher": "deepep", "recompute_modules": "moe_act+layernorm"}),
        (f"{EXPERTS} --no-moe-grouped-gemm", {"expert_kernel": "loop", "expert_tp": None}),
        (DISPATCHED, {"moe_dispatcher": "hybridep", "moe_overlap": True, "expert_tp": 2}),
        (DISPATCHED, {"loss_kernel": "in_place", "fused_loss": True}),
        (FP8, {"fp8_param_gather": True, "cuda_graphs": True}),
        (f"{BATCHED} --moe-token-dispatcher-type flex", {"moe_dispatcher": "alltoall"}),
        (f"{BATCHED} --use-megatron-fsdp", {"sharded_loading": False, "dp_overlap": True}),
        (
            f"{BATCHED} --use-torch-fsdp2 --init-model-with-meta-device",
            {"sharding_backend": "fsdp2", "zero": 3, "sharded_loading": True},
        ),
    ],
)
def test_a_tuning_flag_is_a_recipe_field_and_is_handed_back_untouched(command, expected):
    tuning = Tuning(command)
    assert expected.items() <= tuning.baseline.values.items()
    assert tuning.draft().command.arguments == tuning.stack.command.arguments


def test_only_what_no_field_holds_is_kept():
    assert Tuning(DISPATCHED).request.kept.arguments == {"overlap_param_gather": False}
    tuning = Tuning(f"{BATCHED} --recompute-activations --recompute-modules mlp gdn")
    assert tuning.baseline.recompute_modules == "mlp"
    assert tuning.request.kept.arguments == {"recompute_modules": ["mlp", "gdn"]}


def test_a_flag_that_rules_out_other_recipes_is_also_tried_without():
    axes = Tuning(DISPATCHED).request.axes
    assert (axes["moe_overlap"], axes["expert_tp"]) == ((False, True), None)
    assert (axes["moe_dispatcher"], axes["cuda_graphs"]) == (("alltoall", "hybridep"), (False,))


@pytest.mark.parametrize(("command", "dropout"), [(GPT, "0.1"), (BATCHED, "0.0")])
def test_the_commands_dropout_is_estimated_and_exported(tmp_path, command, dropout):
    tuning = Tuning(command)
    assert tuning.problem.model.dropout == float(dropout)
    flags = flag_values(TARGET.export(tuning.request.run(tuning.baseline)).arguments(tmp_path))
    assert flags["hidden_dropout"] == flags["attention_dropout"] == [dropout]


def test_what_no_estimate_includes_is_named():
    notes = Tuning(f"{EXPERTS} --qk-clip --a-forks-flag 3 --hidden-dropout 0.1").notes
    assert ": --qk-clip, --a-forks-flag." in notes
    assert "both are estimated as 0.1" in notes
    for setting in ("moe_router_dtype=fp32", "exp_avg_dtype=bf16", "attention_dropout=0.0"):
        assert setting in notes
    assert "lr-decay-style" not in notes


def test_the_vocabulary_is_the_tokenizers_or_is_said_to_be_assumed(here):
    (here / "config.json").write_text('{"vocab_size": 1000}')
    command = GPT.replace("NullTokenizer --vocab-size 50257", "HuggingFaceTokenizer")
    assert reading_of(f"{command} --tokenizer-model .").model["vocab"] == 1000
    assert "is assumed" in reading_of(f"{command} --tokenizer-model a/b").model["approximate"]


@pytest.mark.parametrize(
    "command", [f"{DENSE} --hybrid-layer-pattern M*K-", "python pretrain_gpt.py"]
)
def test_a_model_that_cannot_be_told_is_none(command):
    assert reading_of(command).model is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-model-parallel-size two", "two must be a whole number"),
        ("--pipeline-model-parallel-size 0", "at least 1"),
        ("--num-experts 8 --expert-tensor-parallel-size 0", "at least 1"),
        ("--global-batch-size", "needs a value"),
        ("--num-experts 8 --moe-layer-freq 'open(0)'", "must be a number, or a list"),
        ("--recompute-granularity full --recompute-method block", "--recompute-num-layers"),
        ("--deepspeed", "Megatron-DeepSpeed"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(BadInput, match=message):
        reading_of(f"{DENSE} {flags}")


@pytest.mark.parametrize(
    ("command", "changes", "expected"),
    [
        (INTERLEAVED, {}, {}),
        (EXPERTS, {"micro_batch": 2}, {"--micro-batch-size": (1, 2)}),
        (
            GPT,
            {"micro_batch": 2},
            {"--micro-batch-size": (4, 2), "--global-batch-size": (None, 64)},
        ),
        (
            f"{BATCHED} --recompute-granularity full --recompute-method uniform "
            "--recompute-num-layers 2",
            {"recompute_share": 0.25},
            {"--recompute-method": ("uniform", "block"), "--recompute-num-layers": (2, 8)},
        ),
        (BATCHED, {"zero": 1}, {"--use-distributed-optimizer": (False, True)}),
        (
            f"{BATCHED} --use-distributed-optimizer",
            {"dp_overlap": True},
            {"--overlap-grad-reduce": (False, True), "--overlap-param-gather": (False, True)},
        ),
        (
            DISPATCHED,
            {"moe_dispatcher": "alltoall", "expert_tp": None},
            {
                "--expert-tensor-parallel-size": (None, 1),
                "--moe-token-dispatcher-type": ("flex", "alltoall"),
                "--moe-flex-dispatcher-backend": ("hybridep", None),
            },
        ),
        (
            EXPERTS,
            {"recompute": "none"},
            {
                "--recompute-granularity": ("selective", None),
                "--recompute-modules": (["moe_act", "layernorm"], None),
            },
        ),
        (
            FP8,
            {"cuda_graphs": False},
            {
                "--cuda-graph-impl": ("transformer_engine", None),
                "--cuda-graph-modules": (["attn"], None),
            },
        ),
        (INTERLEAVED, {"recompute": "none"}, {"--recompute-activations": (True, False)}),
        (
            INTERLEAVED,
            {"pp": 2},
            {
                "--pipeline-model-parallel-size": (4, 2),
                "--num-layers-per-virtual-pipeline-stage": (2, 4),
            },
        ),
        (
            FP8,
            {"tp": 2},
            {
                "--tensor-model-parallel-size": (1, 2),
                "--sequence-parallel": (True, False),
                "CUDA_DEVICE_MAX_CONNECTIONS": (None, "1"),
            },
        ),
        (
            EXPERTS,
            {"pp": 1},
            {
                "--pipeline-model-parallel-size": (2, 1),
                "--decoder-last-pipeline-num-layers": (14, None),
            },
        ),
    ],
)
def test_an_edit_changes_its_flags_and_those_that_must_follow(
    monkeypatch, command, changes, expected
):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    assert Tuning(command).edits(**changes) == expected


@pytest.mark.parametrize(
    ("name", "values", "added"),
    [
        ("overlap_grad_reduce", (False, True), ("--overlap-grad-reduce",)),
        ("apply_rope_fusion", (True, False), ("--no-rope-fusion",)),
        ("num_workers", (2, 8), ("--num-workers", "8")),
    ],
)
def test_any_other_argument_is_searched_as_a_switch_from_its_default(name, values, added):
    tuning = Tuning(BATCHED, f"recipe.extra.{name}={as_typed(*reversed(values))}")
    assert tuning.baseline.extra == ((name, values[0]),)
    draft = tuning.draft(replace(tuning.baseline, extra=((name, values[1]),)))
    assert draft.command.arguments == (*tuning.stack.command.arguments, *added)


def test_a_field_without_a_flag_is_refused():
    tuning = Tuning(BATCHED)
    with pytest.raises(BadInput, match=r"recipe\.compile=true"):
        tuning.draft(replace(tuning.baseline, compile=True))


def test_a_growing_batch_pins_what_it_must_divide_by_and_trials_run_its_last_size():
    tuning = Tuning(f"{DENSE} --step-batch-size-schedule '0:32 1B:64'")
    assert (tuning.request.axes["micro_batch"], tuning.request.axes["tp"]) == ((1,), (1,))
    flags = flag_values(tuning.trial().command.arguments)
    assert (flags["global_batch_size"], "step_batch_size_schedule" in flags) == (["64"], False)


def test_an_older_release_gets_only_flags_that_it_has(here):
    (here / "megatron").mkdir()
    (here / "megatron/arguments.py").write_text("'--log-interval' '--eval-iters'")
    tuning = Tuning(BATCHED)
    added = tuning.trial().command.arguments[len(tuning.stack.command.arguments) :]
    assert added == ("--log-interval", "1", "--eval-iters", "0")
    assert tuning.edits(pp=2, vpp=4)["--num-layers-per-virtual-pipeline-stage"] == (None, 4)
    assert tuning.problem.framework.stage_split == "even"


# Megatron works these out from the layout and from the flags that are edited.
DERIVED = {
    *("data_parallel_size", "batch_parallel_size", "transformer_pipeline_model_parallel_size"),
    *("virtual_pipeline_model_parallel_size", "overlap_p2p_comm", "batch_p2p_comm", "layout"),
    *("align_param_gather", "eval_micro_batch_size", "microbatch_group_size_per_vp_stage"),
    *("tensor_parallel_num_weight_shards", "expert_tensor_parallel_num_weight_shards"),
    *("tensor_parallel_num_sequence_shards", "expert_tensor_parallel_size", "cpu_offloading"),
    *("recompute_granularity", "recompute_modules", "num_layers_in_last_pipeline_stage"),
    *(
        "_is_global_batch_size_explicitly_specified",
        "te_rng_tracker",
        "use_te_rng_tracker",
        "fp8_param",
        "sequence_parallel",
    ),
}


COMMANDS = {"gpt": GPT, "interleaved": INTERLEAVED, "experts": EXPERTS, "fp8": FP8}
COMMANDS["dispatched"] = DISPATCHED
ADDED_BY_EVERY_EXPORT = {
    "moe_router_dtype",
    "moe_permute_fusion",
    "create_attention_mask_in_dataloader",
}
OWN_FLAGS = "--mock-data --tokenizer-type NullTokenizer --train-iters 9 --lr 1e-4"


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    """Have the real parser read each command, some edits of it, a trial of it and its export."""
    folder = tmp_path_factory.mktemp("megatron")
    cases, launches = {}, {}
    for name, command in COMMANDS.items():
        tuning = Tuning(command)
        recipes = [tuning.baseline, *tuning.drawn(5)]
        drafts = [tuning.draft(recipe) for recipe in recipes]
        cases[name] = tuning, recipes, drafts
        launches |= {(name, index): launch_of(draft) for index, draft in enumerate(drafts)}
        launches[name, "trial"] = launch_of(tuning.trial())
        export = TARGET.export(tuning.request.run(tuning.baseline))
        words = [*TORCHRUN.split(), "pretrain_gpt.py", *export.arguments(folder)]
        launches[name, "export"] = {"argv": words + OWN_FLAGS.split(), "env": export.environment}
    findings, printed = run_parser("megatron", list(launches.values()), folder)
    found = dict(zip(launches, findings, strict=True))
    assert {key: values["error"] for key, values in found.items() if "error" in values} == {}
    return cases, found, dict(zip(launches, printed.split("end of arguments"), strict=False))


def changes(found, original):
    """Return the arguments that differ, but for objects that are printed with their address."""
    return {
        name: value
        for name, value in found.items()
        if value != original[name] and " at 0x" not in str(value) and name != "warnings"
    }


@pytest.mark.heavy
@pytest.mark.parametrize("name", COMMANDS)
def test_megatron_parses_the_recipe_and_no_other_change(here, parsed, name):
    cases, found, dumps = parsed
    tuning, recipes, drafts = cases[name]
    kept = tuning.request.kept
    for index, (recipe, draft) in enumerate(zip(recipes, drafts, strict=True)):
        (here / "run.log").write_text(dumps[name, index])
        reading = read_baseline("run.log")
        in_dump = reading.baseline.pop("kept", {"arguments": {}})["arguments"]
        assert stated_recipe(reading.baseline, tuning.problem, {}) == recipe
        assert reading.job["global_batch"] == tuning.problem.job.global_batch

        changed = changes(found[name, index], found[name, 0]).keys() - DERIVED
        listed = {edit.key.removeprefix("--") for edit in draft.edits}
        assert {argument for argument in changed if flag_of(argument) not in listed} == set()
        if kept:
            suited = kept.arguments.keys() - unsuited_settings(kept, recipe)
            assert [key for key in suited if in_dump.get(key) != kept.arguments[key]] == []


@pytest.mark.heavy
def test_the_defaults_are_megatrons(parsed):
    found = parsed[1]["gpt", 0]
    stated = flag_values(parse_command(shlex.split(GPT)).arguments)
    assert USUAL.keys() - found.keys() == set()
    differing = {
        name: found[name]
        for name in DEFAULTS.keys() & found.keys() - stated.keys()
        if (found[name] or None) != (DEFAULTS[name] or None)
    }
    # Megatron turns these into types of its own, or works them out from the others.
    assert differing == {
        "attention_backend": "AttnBackend.auto",
        "cp_comm_type": "p2p",
        "cuda_graph_scope": None,  # older releases have "full"
        "expert_tensor_parallel_size": 1,
        "ffn_hidden_size": 4096,
        "global_batch_size": 64,
        "kv_channels": 64,
        "num_query_groups": 16,
        "add_qkv_bias": True,
        "apply_rope_fusion": False,
        "overlap_p2p_comm": False,
    }


@pytest.mark.heavy
def test_a_trial_logs_every_step_and_leaves_no_trace(parsed):
    _, found, _ = parsed
    assert changes(found["interleaved", "trial"], found["interleaved", 0]) == {
        **dict.fromkeys(("save", "load", "tensorboard_dir", "wandb_project")),
        **dict.fromkeys(("log_progress", "enable_one_logger"), False),
        "eval_iters": 0,
        "log_interval": 1,
        "log_memory_interval": 1,
    }


@pytest.mark.heavy
@pytest.mark.parametrize("name", COMMANDS)
def test_the_export_of_the_baseline_has_every_kept_setting(parsed, name):
    _, found, _ = parsed
    changed = changes(found[name, "export"], found[name, 0]).keys()
    if name == "experts":  # The export states the same uneven stages as a layout.
        assert "Et*18|t*14L" in str(found[name, "export"]["pipeline_model_parallel_layout"])
        changed -= {"pipeline_model_parallel_layout", "decoder_last_pipeline_num_layers"}
    assert changed & USUAL.keys() <= ADDED_BY_EVERY_EXPORT
