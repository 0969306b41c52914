"""`baseline=` may name a Megatron log or launch script, torchtitan's TOML or a DeepSpeed JSON.

tests/frameworks/test_command.py reads the real Megatron's logs.
"""

import json

import pytest

from autotune.frameworks.legality import adjusted
from autotune.inputs.commands.words import flag_values
from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.planning.export import export
from autotune.schema.errors import BadInput
from autotune.storage.identity import identity_of
from autotune.tuning.runners.command.trial_command import trial_command

JOB = ["model=llama3-8b", "cluster=h100", "cluster.devices=16"]
ARGUMENTS = {
    "accumulate_allreduce_grads_in_fp32": True,
    "bf16": True,
    "context_parallel_size": 1,
    "data_parallel_size": 4,
    "fp16": False,
    "fp8": None,
    "fp8_recipe": "delayed",
    "global_batch_size": 128,
    "micro_batch_size": 2,
    "num_distributed_optimizer_instances": 1,
    "num_layers": 32,
    "optimizer": "adam",
    "pipeline_model_parallel_size": 2,
    "recompute_granularity": None,
    "recompute_method": None,
    "recompute_num_layers": None,
    "seq_length": 2048,
    "sequence_parallel": True,
    "tensor_model_parallel_size": 2,
    "use_distributed_optimizer": True,
    "virtual_pipeline_model_parallel_size": None,
}
CONFIG = {
    "train_batch_size": 64,
    "train_micro_batch_size_per_gpu": 2,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2},
}


def from_log(here, arguments, *words, prefix="", encoding="utf-8"):
    lines = (
        f"{prefix}  {name} {'.' * (48 - len(name))} {value}" for name, value in arguments.items()
    )
    (here / "slurm-1.out").write_text(
        "\r\n".join(["Loading: {é", *lines, "training ..."]), encoding
    )
    return load_request([*JOB, "framework=megatron", "baseline=slurm-1.out", *words])


def from_json(here, config, *words):
    (here / "ds.json").write_text(json.dumps(config))
    return load_request([*JOB, "framework=deepspeed", "baseline=ds.json", *words])


@pytest.mark.parametrize(
    ("prefix", "encoding"), [("", "utf-8"), ("[default0]:", "utf-16"), (" 0: ", "latin-1")]
)
def test_a_megatron_log_gives_the_recipe_and_the_job(here, prefix, encoding):
    request = from_log(here, ARGUMENTS, prefix=prefix, encoding=encoding)
    assert request.baseline.label == "mb2 tp2+sp pp2 zero1 bf16"
    assert (request.problem.job.seq_len, request.problem.job.global_batch) == (2048, 128)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"virtual_pipeline_model_parallel_size": 4}, {"vpp": 4, "pp_schedule": "interleaved"}),
        ({"fp8": "hybrid"}, {"precision": "fp8", "scaling": "tensorwise"}),
        ({"recompute_granularity": "selective"}, {"recompute": "attention"}),
        (
            {
                "recompute_granularity": "full",
                "recompute_method": "block",
                "recompute_num_layers": 4,
            },
            {"recompute": "full", "recompute_share": 0.25},
        ),
        (
            {"recompute_granularity": "selective", "recompute_modules": "['mlp', 'layernorm']"},
            {"recompute": "selective", "recompute_modules": "layernorm+mlp"},
        ),
        ({"overlap_grad_reduce": False}, {"dp_overlap": False}),
        ({"num_distributed_optimizer_instances": 2}, {"shard_group": 2}),
    ],
)
def test_megatrons_techniques_become_recipe_fields(here, changes, expected):
    unchanged = from_log(here, ARGUMENTS).baseline
    assert from_log(here, ARGUMENTS | changes).baseline.changes_from(unchanged) == expected


UNHELD = {
    "exp_avg_dtype": "torch.bfloat16",
    "exp_avg_sq_dtype": "torch.float32",
    "use_precision_aware_optimizer": True,
    "optimizer_cpu_offload": True,
    "optimizer_offload_fraction": 0.5,
    "decoder_first_pipeline_num_layers": 15,
    "cuda_graph_impl": "transformer_engine",
    "cuda_graph_modules": "[<CudaGraphModule.attn: 2>, <CudaGraphModule.mlp: 3>]",
    "recompute_granularity": "selective",
    "recompute_modules": "['layernorm', 'mlp']",
    "num_experts": None,
    "moe_token_dispatcher_type": "allgather",
}
TEMPLATE = "trainer.command=torchrun pretrain_gpt.py {flags}"


def trial_flags(request, here, **changes):
    command, _ = trial_command(request, adjusted(request.problem, request.baseline, changes), here)
    return flag_values(command.words)


def test_settings_without_a_recipe_field_are_named_and_reach_the_baselines_trial(here):
    request = from_log(here, ARGUMENTS | UNHELD, TEMPLATE)
    expected = {
        "exp_avg_dtype": ["bf16"],
        "use_precision_aware_optimizer": [],
        "cuda_graph_impl": ["transformer_engine"],
        "cuda_graph_modules": ["attn", "mlp"],
    }
    assert request.kept.arguments.keys() == expected.keys()
    assert all(name in " ".join(request.notes) for name in expected)
    expected |= {"optimizer_offload_fraction": ["0.5"]}
    expected |= {"pipeline_model_parallel_layout": ["Et*15|t*17L"]}
    assert expected.items() <= trial_flags(request, here).items()


def test_a_kept_setting_stays_only_with_recipes_that_it_suits(here):
    request = from_log(here, ARGUMENTS | UNHELD, TEMPLATE)
    changes = {"pp": 4, "offload": "none", "cuda_graphs": False}
    assert trial_flags(request, here, **changes).keys() & request.kept.arguments == set()
    flags = trial_flags(request, here, **changes, precision_aware_optimizer=True)
    assert flags.keys() & request.kept.arguments == {
        "exp_avg_dtype",
        "use_precision_aware_optimizer",
    }


def test_a_stored_setting_that_is_a_field_now_goes_with_the_same_recipes_as_before(here):
    fields = {"micro_batch": 1, "zero": 1, "precision": "fp8", "scaling": "tensorwise"}
    arguments = {"overlap_grad_reduce": False, "fp8_param_gather": True}
    kept = {"target": "megatron", "arguments": arguments, "made_for": fields}
    (here / "old.yaml").write_text(
        json.dumps({"baseline": fields | {"kept": kept}, "recipe": fields})
    )
    request = load_request([*JOB, "framework=megatron", "baseline=old.yaml", TEMPLATE])
    watched = {"overlap_grad_reduce", "overlap_param_gather", "fp8_param_gather"}
    assert trial_flags(request, here).keys() & watched == {"fp8_param_gather"}
    assert trial_flags(request, here, zero=0).keys() & watched == set()


def test_a_winners_config_keeps_them_for_the_export_and_as_a_baseline(here):
    request = from_log(here, ARGUMENTS | UNHELD)
    winner = request.pinned_to(adjusted(request.problem, request.baseline, {"cuda_graphs": False}))
    (here / "best.yaml").write_text(json.dumps(to_config(winner)))
    saved = load_request(["best.yaml"])
    assert saved.kept == load_request([*JOB, "baseline=best.yaml"]).kept == request.kept
    exported = export(saved)
    assert "--exp-avg-dtype bf16" in exported.files["launch.sh"]
    assert "your baseline's cuda_graph_impl" in exported.warnings[0]


def test_they_are_in_the_identity_only_if_they_reach_the_trials(here):
    assert "baseline.kept" in identity_of(from_log(here, ARGUMENTS | UNHELD, TEMPLATE))
    assert "baseline.kept" not in identity_of(from_log(here, ARGUMENTS, TEMPLATE))
    assert "baseline.kept" not in identity_of(from_log(here, ARGUMENTS | UNHELD))


SCRIPT = """#!/bin/bash
touch it-ran
TP=${TP:-2}
LAYOUT=(
  --tensor-model-parallel-size $TP  # within a node
  --sequence-parallel
)
BATCH="--micro-batch-size 2 \\
  --global-batch-size $((TP * 32))
  --seq-length 2048"
torchrun $LAUNCHER_OPTIONS --nnodes $(wc -l < hosts) pretrain_gpt.py "${LAYOUT[@]}" $BATCH \\
  --bf16 --manual-gc --save $1
"""


def from_script(here, text):
    (here / "run.sh").write_bytes(text.replace("\n", "\r\n").encode())
    return load_request([*JOB, "framework=megatron", "baseline=run.sh"])


def test_a_launch_script_is_read_and_not_run(here, monkeypatch):
    monkeypatch.setenv("TP", "4")
    request = from_script(here, SCRIPT)
    assert request.baseline.label == "mb2 tp4+sp no-dp-overlap bf16"
    assert (request.problem.job.seq_len, request.problem.job.global_batch) == (2048, 128)
    assert request.kept.arguments["manual_gc"] is True
    assert "--nnodes $(wc -l < hosts), --save $1." in " ".join(request.notes)
    assert not (here / "it-ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCRIPT.replace("${TP:-2}", "$(nproc)"), r"--tensor-model-parallel-size is \$\(nproc\)"),
        ("python other.py --steps 3", "starts no trainer that can be read"),
    ],
)
def test_a_script_that_does_not_tell_the_recipe_is_refused(here, text, message):
    with pytest.raises(BadInput, match=message):
        from_script(here, text)


def test_a_torchtitan_toml_gives_the_recipe_and_the_job(here):
    text = (
        "[training]\nlocal_batch_size = 3\ngc_freq = 1\n[parallelism]\ntensor_parallel_degree = 4\n"
    )
    (here / "run.toml").write_text(text)
    request = load_request([*JOB, "framework=torchtitan", "baseline=run.toml"])
    assert request.baseline.label == "mb3 tp4+sp zero3 recompute-selective bf16"
    assert (request.problem.job.seq_len, request.problem.job.global_batch) == (2048, 12)
    assert "training.gc_freq=1" in " ".join(request.notes)

    (here / "run.toml").write_text('[project]\nname = "mine"\n')
    with pytest.raises(BadInput, match="not a torchtitan config"):
        load_request([*JOB, "baseline=run.toml"])


def test_the_command_line_wins_and_a_pinned_axis_does_not(here):
    request = from_log(
        here, ARGUMENTS, "job.seq_len=1024", "baseline.micro_batch=1", "recipe.vpp=2"
    )
    assert request.problem.job.seq_len == 1024
    assert (request.baseline.micro_batch, request.baseline.vpp) == (1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(list(ARGUMENTS.items())[:-2]), "lacks 'use_distributed_optimizer'"),
        (ARGUMENTS | {"use_distributed_optimizer": "Tr[rank3]"}, "would not print"),
        (ARGUMENTS | {"fp8": "hybrid", "fp8_recipe": None}, "would not print"),
        (ARGUMENTS | {"micro_batch_size": "9" * 5000}, "baseline.micro_batch"),
        (ARGUMENTS | {"optimizer": "sgd"}, "baseline.optimizer"),
        (ARGUMENTS | {"tensor_model_parallel_size": 3}, "baseline.tp=3"),
        (ARGUMENTS | {"deepspeed": True}, "Name that file"),
    ],
)
def test_a_bad_megatron_log_is_refused(here, arguments, message):
    with pytest.raises(BadInput, match=message):
        from_log(here, arguments)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"micro_batch": 2, "zero": 2, "precision": "bf16", "offload": "none"}),
        ({"bf16": {"enabled": False}}, {"precision": "fp32"}),
        ({"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}, {"precision": "bf16"}),
        ({"bf16": {}, "fp16": {"enabled": True}}, {"precision": "fp16"}),
        (
            {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}},
            {"offload": "optimizer"},
        ),
        (
            {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}},
            {"offload": "parameters_only"},
        ),
        (
            {"zero_optimization": {"stage": 3, "offload_param": {"device": "none"}}},
            {"offload": "none"},
        ),
        (
            {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}},
            {"secondary_shard_group": 8},
        ),
    ],
)
def test_a_deepspeed_config_gives_the_recipe_and_the_batch(here, changes, expected):
    request = from_json(here, CONFIG | changes)
    assert {field: request.baseline.values[field] for field in expected} == expected
    assert request.problem.job.global_batch == 64


@pytest.mark.parametrize(
    "stated", [{}, {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}]
)
def test_a_micro_batch_is_not_guessed(here, stated):
    config = {"zero_optimization": {"stage": 3}, **stated}
    with pytest.raises(BadInput, match=r"baseline\.micro_batch="):
        from_json(here, config)
    assert from_json(here, config, "baseline.micro_batch=2").baseline.micro_batch == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"zero_optimization": {"stage": 4}}, "baseline.zero"),
        ({"zero_optimization": {"stage": {"a": 1}}}, "baseline.zero"),
        ({"train_micro_batch_size_per_gpu": 0}, "baseline.micro_batch"),
        ({"train_micro_batch_size_per_gpu": "${BATCH}"}, "baseline.micro_batch"),
        ({"train_batch_size": "many"}, "job.global_batch"),
        ({"zero_optimization": {"offload_optimizer": {"device": "CPU"}}}, "device is 'CPU'"),
        ({"zero_optimization": {"offload_param": {"device": " cpu "}}}, "device is ' cpu '"),
    ],
)
def test_a_bad_deepspeed_config_is_refused(here, changes, message):
    with pytest.raises(BadInput, match=message):
        from_json(here, CONFIG | changes)


def test_a_config_file_may_name_the_baselines_file(here):
    (here / "ds.json").write_text(json.dumps(CONFIG))
    (here / "sweep.yaml").write_text(
        "model: gpt2\ncluster: h100\nframework: deepspeed\nbaseline: ds.json\n"
    )
    assert load_request(["sweep.yaml"]).baseline.zero == 2
