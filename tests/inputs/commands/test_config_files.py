"""`plan -- COMMAND` and `baseline=` read the tools' own files, and run nothing."""

import json
import shlex
from pathlib import Path

import pytest

from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.tuning.preflight import find_candidates
from support.commands import in_process

MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "intermediate_size": 8192,
    "vocab_size": 32000,
}
SCRIPT_FLAGS = "--model_name_or_path model --block_size 64"
FILES = {
    "sft.yaml": (
        "model_name_or_path: model\nmax_length: 512\nper_device_train_batch_size: 2\n"
        "gradient_accumulation_steps: 4\nlearning_rate: 1.0e-5\nuse_peft: true\nlora_r: 4\n"
        "load_in_4bit: true\nlora_target_modules: [q_proj, k_proj]\n"
    ),
    "axolotl.yml": (
        "base_model: model\nsequence_len: 1024\nmicro_batch_size: 3\n"
        "gradient_accumulation_steps: 2\nbf16: auto\nflash_attention: true\nwandb_project:\n"
        "deepspeed: zero2.json\ntiled_mlp: true\n"
    ),
    "factory.yaml": (
        "model_name_or_path: model\nstage: dpo\nfinetuning_type: full\ncutoff_len: 256\n"
        "per_device_train_batch_size: 4\nbf16: true\ndisable_gradient_checkpointing: true\n"
        "flash_attn: disabled\n"
    ),
    "fsdp.yaml": (
        "distributed_type: FSDP\nnum_processes: 4\nmixed_precision: bf16\nfsdp_config:\n"
        "  fsdp_version: 2\n  fsdp_reshard_after_forward: false\n"
        "  fsdp_activation_checkpointing: true\n  fsdp_forward_prefetch: true\n"
    ),
    "swift.sh": (
        "BATCH=4\nNPROC_PER_NODE=2 \\\nswift sft --model model --train_type full \\\n"
        "  --per_device_train_batch_size $BATCH --gradient_accumulation_steps $((16 / BATCH))\n"
    ),
    "sizes.json": json.dumps(
        {
            "bf16": {"enabled": True},
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": 16,
            "zero_optimization": {"stage": 3},
        }
    ),
    "total.json": json.dumps(
        {"bf16": {"enabled": "auto"}, "train_batch_size": 128, "zero_optimization": {"stage": 1}}
    ),
    "zero2.json": json.dumps(
        {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "mics": 2}}
    ),
}


@pytest.fixture(autouse=True)
def users_files(here, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(here))
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(MODEL))
    for name, text in FILES.items():
        Path(name).write_text(text)


def planned(command, *settings):
    [request] = load_plan_requests(["cluster=h100", *settings], shlex.split(command), None)
    return request


@pytest.mark.parametrize(
    ("command", "label", "devices", "global_batch", "seq_len", "adapter"),
    [
        ("trl sft --config sft.yaml", "mb2 recompute-full bf16", 8, 64, 512, "qlora"),
        (
            "trl sft --config sft.yaml --per_device_train_batch_size 1 --no_gradient_checkpointing "
            "--accelerate_config zero3 --num_processes 2",
            *("mb1 zero3 bf16", 2, 8, 512, "qlora"),
        ),
        ("bash swift.sh", "mb4 recompute-full no-master bf16", 2, 32, 4096, "none"),
        ("axolotl train axolotl.yml", "mb3 zero2 offload-optimizer bf16", 8, 48, 1024, "none"),
        (
            "llamafactory-cli train factory.yaml gradient_accumulation_steps=2",
            *("mb4 math-attention bf16", 8, 64, 256, "none"),
        ),
        (
            "NPROC_PER_NODE=2 swift sft --model model --max_length 128 --deepspeed zero3_offload",
            *("mb1 zero3 recompute-full offload-parameters bf16", 2, 16, 128, "lora"),
        ),
        (
            "swift sft --model model --max_length 128 --per_device_train_batch_size 3",
            *("mb3 recompute-full bf16", 1, 18, 128, "lora"),
        ),
        (
            "axolotl train --micro-batch-size 1 axolotl.yml",
            *("mb1 zero2 offload-optimizer bf16", 8, 16, 1024, "none"),
        ),
        (
            f"deepspeed t.py {SCRIPT_FLAGS} --deepspeed sizes.json",
            "mb2 zero3 bf16",
            8,
            256,
            64,
            "none",
        ),
        (
            f"deepspeed --num_gpus 2 t.py {SCRIPT_FLAGS} --deepspeed total.json",
            *("mb8 zero1 fp32", 2, 128, 64, "none"),
        ),
        (
            f"deepspeed t.py {SCRIPT_FLAGS} --deepspeed total.json",
            *("mb8 zero1 fp32", 8, 128, 64, "none"),
        ),
        (
            "CUDA_VISIBLE_DEVICES=0,1 NNODES=3 llamafactory-cli train factory.yaml",
            *("mb4 math-attention bf16", 6, 24, 256, "none"),
        ),
        (
            "swift sft --model model --max_length 128 --dataset a.json b.json",
            *("mb1 recompute-full bf16", 1, 16, 128, "lora"),
        ),
        (f"CUDA_VISIBLE_DEVICES=3 python t.py {SCRIPT_FLAGS}", "mb8 fp32", 1, 8, 64, "none"),
        (
            "CUDA_VISIBLE_DEVICES=0,1 llamafactory-cli train factory.yaml",
            *("mb4 math-attention bf16", 2, 8, 256, "none"),
        ),
        (
            "trl sft --config sft.yaml --accelerate_config single_gpu",
            *("mb2 recompute-full bf16", 1, 8, 512, "qlora"),
        ),
        (
            "accelerate launch --config_file fsdp.yaml t.py --model_name_or_path model "
            "--block_size 64",
            *("mb8 zero2 recompute-full bf16", 4, 32, 64, "none"),
        ),
    ],
)
def test_a_command_gives_its_job_and_its_recipe(
    command, label, devices, global_batch, seq_len, adapter
):
    request = planned(command)
    problem, job = request.problem, request.problem.job
    assert (problem.model.layers, problem.cluster.devices) == (16, devices)
    assert (job.global_batch, job.seq_len, job.adapter) == (global_batch, seq_len, adapter)
    assert problem.label(request.baseline) == label


@pytest.mark.parametrize(
    ("tool", "usual_name", "other_name"),
    [
        ("trl sft --config", "sft.yaml", "sft.YAML"),
        ("trl sft --config", "sft.yaml", "sft.conf"),
        ("axolotl train", "axolotl.yml", "axolotl.YML"),
    ],
)
def test_a_config_is_read_under_any_name_that_its_tool_takes(tool, usual_name, other_name):
    Path(other_name).write_text(FILES[usual_name])
    usual, other = planned(f"{tool} {usual_name}"), planned(f"{tool} {other_name}")
    assert (other.problem, other.baseline) == (usual.problem, usual.baseline)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("trl sft --config sft.yaml", None),
        ("deepspeed --num_gpus 2 --num_nodes 1 t.py", None),
        ("trl sft --config sft.yaml --some_new_kernel true", "some_new_kernel."),
        (
            "trl sft --config sft.yaml --output_router_logits --log_level info",
            "output_router_logits.",
        ),
        ("axolotl train axolotl.yml", "tiled_mlp, zero_optimization.mics."),
        ("accelerate launch --config_file fsdp.yaml t.py", "fsdp_forward_prefetch."),
        ("llamafactory-cli train factory.yaml quantization_bit=8", "quantization_bit=8."),
        ("llamafactory-cli train factory.yaml use_adam_mini=true", "use_adam_mini."),
        ("swift sft --modules_to_save lm_head --save_steps 5", "modules_to_save."),
    ],
)
def test_a_key_that_is_not_understood_is_named(command, named):
    notes = planned(command, "model=gpt2").notes
    lists = [note.partition("them: ")[2] for note in notes if "not understood" in note]
    assert lists == ([named] if named else [])


@pytest.mark.parametrize(
    ("flags", "is_assumed"),
    [("", True), ("--per_device_train_batch_size 8", False), ("--deepspeed sizes.json", False)],
)
def test_a_batch_that_a_script_may_set_itself_is_said_to_be_assumed(flags, is_assumed):
    notes = " ".join(planned(f"torchrun t.py {SCRIPT_FLAGS} {flags}").notes)
    assert ("default is assumed" in notes) == is_assumed


def test_a_shell_scripts_config_is_found_in_the_folder_that_it_changes_to():
    Path("runs").mkdir()
    Path("runs/sft.yaml").write_text(FILES["sft.yaml"].replace("size: 2", "size: 16"))
    Path("runs/t.sh").write_text('cd "$(dirname "$0")"\ntrl sft --config sft.yaml\n')
    request = planned("bash runs/t.sh")
    assert request.baseline.micro_batch == 16
    assert "not resolved" not in " ".join(request.notes)


def test_what_only_a_run_of_a_shell_script_could_tell_is_named():
    Path("t.sh").write_text(
        f"source /no/such/env.sh\nN=$(nproc)\naccelerate launch --num_processes $N t.py "
        f"{SCRIPT_FLAGS} --per_device_train_batch_size 2 --gradient_accumulation_steps $((64 / N))"
    )
    request = planned("bash t.sh", "cluster.devices=4", "job.global_batch=128")
    assert (request.baseline.micro_batch, request.problem.job.global_batch) == (2, 128)
    assert request.notes[0].endswith(
        "source /no/such/env.sh, --num_processes $(nproc), "
        "--gradient_accumulation_steps $((64 / N))."
    )


def test_unknown_words_after_a_flag_leave_its_value_alone():
    Path("t.sh").write_text(
        f"python t.py {SCRIPT_FLAGS} --bf16 $MORE --per_device_train_batch_size 2 $(cat flags)"
    )
    baseline = planned("bash t.sh").baseline
    assert (baseline.micro_batch, baseline.precision) == (2, "bf16")


def test_a_tools_ranks_may_be_exported(monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "4")
    assert planned("swift sft --model model").problem.cluster.devices == 4


def test_a_plan_shows_yours_and_the_edits_and_writes_nothing(here):
    before = sorted(here.rglob("*"))
    words = [
        "plan",
        "cluster=h100",
        "cluster.devices=1",
        "--",
        "trl",
        "sft",
        "--config",
        "sft.yaml",
    ]
    shown = in_process(*words).stdout
    assert "Yours:" in shown and "per_device_train_batch_size: 2 -> 8" in shown
    [cluster] = json.loads(in_process(words[0], "--json", *words[1:]).stdout)["clusters"]
    assert cluster["yours"]["recipe"]["micro_batch"] == 2
    assert {"key": "gradient_accumulation_steps", "from": 4, "to": 1} in cluster["edits"]
    assert sorted(here.rglob("*")) == before


def test_another_task_and_an_unknown_architecture_are_marked():
    Path("model/config.json").write_text(json.dumps(MODEL | {"model_type": "novel"}))
    notes = " ".join(planned("llamafactory-cli train factory.yaml stage=kto").notes)
    assert "kto is estimated as plain fine-tuning" in notes
    assert "model is approximate" in notes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- python t.py", "do not give its model. Add model="),
        ("-- trl sft --config missing.yaml", "missing.yaml cannot be read"),
        (
            "-- trl sft --config sft.yaml --per_device_train_batch_size two",
            "must be a number|valid",
        ),
        ("recipe.tp=2 -- trl sft --config sft.yaml", "recipe.tp=2 cannot be set in this command"),
        ("recipe.optimizer=muon -- trl sft --config sft.yaml", "Use recipe.extra.optim"),
        ("recipe.precision=fp8 -- trl sft --config sft.yaml", "recipe.precision=fp8 is illegal"),
        ("trainer=slice -- trl sft --config sft.yaml", "cannot stand beside a command"),
        ("trainer=trace -- trl sft --config sft.yaml", "follows a Megatron-LM or torchtitan"),
        ("serach.trials=2 -- trl sft --config sft.yaml", "Did you mean search.trials"),
        ("--", "Name your training command after --"),
    ],
)
def test_bad_input_is_explained(words, message):
    refused = in_process("plan", "cluster=h100", *words.split(), status=2)
    assert any(part in refused.stderr for part in message.split("|"))


@pytest.mark.parametrize(
    ("name", "label", "global_batch", "adapter"),
    [
        ("sft.yaml", "mb2 recompute-full fused-loss bf16", 64, "qlora"),
        (
            "axolotl.yml",
            "mb3 zero2 deepspeed no-dp-overlap offload-optimizer bf16-grads bf16",
            48,
            "none",
        ),
        ("swift.sh", "mb4 recompute-full no-master bf16", 32, "none"),
        ("factory.yaml", "mb4 math-attention bf16", 32, "none"),
        ("fsdp.yaml", "mb1 zero2 fsdp2 recompute-full bf16", 64, "none"),
    ],
)
def test_each_file_is_a_baseline(name, label, global_batch, adapter):
    words = ["model=./model", "cluster=h100", "framework=transformers", f"baseline={name}"]
    request = load_request(words)
    assert request.problem.label(request.baseline) == label
    assert (request.problem.job.global_batch, request.problem.job.adapter) == (
        global_batch,
        adapter,
    )


def test_the_baselines_own_precision_is_searched():
    words = ["model=llama3-8b", "cluster=h100", "framework=megatron", "trainer.command=t {flags}"]
    request = load_request([*words, "baseline=precision=fp8,scaling=blockwise,zero=1"])
    recipes = find_candidates(request, Observer()).recipes
    assert recipes.values_of("precision") == {"bf16", "fp8"}
    assert len(recipes.rows_with({"precision": "fp8", "scaling": "blockwise"})) > 10


def test_another_framework_takes_only_the_general_part_of_a_baseline():
    request = load_request(["model=./model", "cluster=h100", "baseline=axolotl.yml"])
    assert (
        request.problem.label(request.baseline) == "mb3 zero2 offload-optimizer unfused-norm bf16"
    )


@pytest.mark.parametrize(
    ("command", "name", "backend"),
    [
        ("trl sft --config sft.yaml --accelerate_config fsdp1", "trl", "fsdp1"),
        ("axolotl train axolotl.yml", "axolotl", "deepspeed"),
        ("llamafactory-cli train factory.yaml", "llamafactory", None),
        ("swift sft --model model --fsdp fsdp2", "swift", "fsdp2"),
        (f"accelerate launch --config_file fsdp.yaml t.py {SCRIPT_FLAGS}", "transformers", "fsdp2"),
    ],
)
def test_a_command_has_its_tools_profile_and_its_sharding_library(command, name, backend):
    request = planned(command)
    assert (request.problem.framework.name, request.baseline.sharding_backend) == (name, backend)
    assert request.baseline.sync_each_batch == (backend == "deepspeed")


def test_deepspeeds_sizes_are_its_own_defaults_unless_they_are_stated_or_auto():
    zero = {"stage": 3, "reduce_bucket_size": "auto", "stage3_max_live_parameters": 3e7}
    config = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    Path("ds.json").write_text(json.dumps(config | {"zero_optimization": zero}))
    request = planned(f"deepspeed t.py {SCRIPT_FLAGS} --deepspeed ds.json")
    framework = request.problem.framework
    assert framework.deepspeed_reduce_bucket is None
    assert framework.deepspeed_prefetch_bucket == 5 * 10**7
    assert framework.deepspeed_max_live_parameters == 3 * 10**7
    assert request.baseline.grad_dtype == "fp32"
    assert not any("not understood" in note for note in request.notes)

    Path("ds.json").write_text(json.dumps({"zero_optimization": zero | {"sub_group_size": "big"}}))
    with pytest.raises(BadInput, match="sub_group_size is 'big'"):
        planned(f"deepspeed t.py {SCRIPT_FLAGS} --deepspeed ds.json")


def test_the_kernels_and_the_dtypes_are_read():
    Path("axolotl.yml").write_text(
        "base_model: model\nliger_cross_entropy: true\nexperts_implementation: eager\n"
        "group_by_length: true\ntf32: false\n"
    )
    Path("model/config.json").write_text(json.dumps(MODEL | {"model_type": "mixtral"}))
    request = planned("axolotl train axolotl.yml")
    assert (request.baseline.loss_kernel, request.baseline.expert_kernel) == ("in_place", "loop")
    assert set(request.axes["expert_kernel"]) == {"grouped", "loop"}
    assert request.problem.job.group_by_length and not request.problem.tf32
    # Unless it is given a dtype, TRL loads in fp32 whatever it does not quantise.
    assert planned("trl sft --config sft.yaml").problem.kbit_upcast
    assert not planned("trl sft --config sft.yaml --dtype bfloat16").problem.kbit_upcast
