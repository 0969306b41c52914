"""A torchtitan command is read from its config, and edited only where its recipe changes."""

import os
import shlex
import sys
import tomllib
from unittest import mock

import pytest

from autotune.inputs.commands.torchtitan import stack as titan_stack
from autotune.inputs.commands.torchtitan.probe import CHANGED, TYPE
from autotune.inputs.commands.torchtitan.resolve import resolved_config
from autotune.inputs.commands.torchtitan.stack import TorchtitanStack
from autotune.inputs.commands.words import parse_command
from autotune.schema.errors import BadInput
from support.exports import run_parser
from support.launches import TORCHRUN, Tuning, launch_of

TRAIN = f"{TORCHRUN} --local-ranks-filter 0 -m torchtitan.train"
WITH_FILE = f"{TRAIN} --job.config_file run.toml"
TOML = """# My run
[model]
name = "llama3"
flavor = "8B"

[optimizer]
lr = 2e-5

[training]
local_batch_size = 2  # as much as fits
seq_len = 4096
steps = 500

[metrics]
enable_tensorboard = true

[checkpoint]
enable = true

[activation_checkpoint]
mode = "full"
"""
TOML_OF_2024 = """[model]
flavor = "70B"
[training]
batch_size = 4
tensor_parallel_degree = 8
compile = true
[experimental]
enable_async_tensor_parallel = true
[float8]
enable_float8_linear = true
[checkpoint]
enable_checkpoint = true
"""


@pytest.fixture
def toml(here):
    (here / "run.toml").write_text(TOML)
    return here / "run.toml"


def reading_of(command):
    return TorchtitanStack(parse_command(shlex.split(command))).read()


def test_a_toml_file_gives_the_model_the_job_and_the_recipe(toml):
    tuning = Tuning(WITH_FILE)
    job = tuning.problem.job
    assert (tuning.problem.model.name, tuning.notes) == ("llama3-8b", "")
    assert (job.seq_len, job.global_batch, job.learning_rate) == (4096, 32, 2e-5)
    assert tuning.baseline.label == "mb2 zero3 recompute-full bf16"


@pytest.mark.parametrize(
    ("flags", "label"),
    [
        (
            "--parallelism.tensor-parallel-degree=2 --compile.enable",
            "mb2 tp2+sp zero3 recompute-full compile bf16",
        ),
        ("--parallelism.data_parallel_replicate_degree 2", "mb2 zero3/8 recompute-full bf16"),
        (
            "--parallelism.data_parallel_replicate_degree 16 --activation_checkpoint.mode none",
            "mb2 bf16",
        ),
        (
            "--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule "
            "Interleaved1F1B --parallelism.pipeline_parallel_layers_per_stage 6",
            "mb1 pp2x3 zero3 recompute-full bf16",
        ),
        ("--model.converters quantize.linear.float8", "mb2 zero3 recompute-full fp8-tensorwise"),
    ],
)
def test_flags_outrank_the_file(toml, flags, label):
    tuning = Tuning(f"{WITH_FILE} {flags}")
    assert tuning.baseline.label == label
    assert {recipe.precision for recipe in tuning.drawn(3)} == {tuning.baseline.precision}


def test_what_no_estimate_includes_is_named(toml):
    toml.write_text(TOML + '[parallelism]\ndisable_loss_parallel = true\n[mine]\nkernel = "fast"\n')
    notes = Tuning(f"{WITH_FILE} --activation_checkpoint.mode selective").notes
    assert "parallelism.disable_loss_parallel=True, mine.kernel=fast." in notes
    assert "selective_ac_option=2 is estimated as if it were op" in notes


def test_a_flavor_without_a_preset_gives_no_model(toml):
    assert reading_of(f"{WITH_FILE} --model.flavor mine").model is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--training.seq_len long", "seq_len is 'long', and must be a whole number"),
        ("--parallelism.tensor_parallel_degree 0", "must be at least 1"),
        ("--job.config_file none.toml", "none.toml cannot be read"),
        (
            "--parallelism.pipeline_parallel_degree 2 "
            "--parallelism.pipeline_parallel_schedule Mine",
            "Mine is not known",
        ),
    ],
)
def test_a_bad_config_is_refused(toml, flags, message):
    with pytest.raises(BadInput, match=message):
        reading_of(f"{WITH_FILE} {flags}")


def test_a_key_is_edited_where_the_user_set_it_and_the_global_batch_stays(toml):
    draft = Tuning(f"{WITH_FILE} --compile.enable").draft(micro_batch=1, compile=False)
    assert [(edit.key, edit.old, edit.new, edit.place) for edit in draft.edits] == [
        ("compile.enable", True, False, "the command"),
        ("training.local_batch_size", 2, 1, "run.toml"),
        ("training.global_batch_size", -1, 32, "run.toml"),
    ]
    assert draft.command.arguments[1:] == (str(draft.folder / "run.toml"), "--compile.no-enable")
    expected = TOML.replace("size = 2", "size = 1").replace(
        "500\n", "500\nglobal_batch_size = 32\n"
    )
    assert (draft.files["run.toml"], toml.read_text()) == (expected, TOML)


def test_a_trial_of_a_file_logs_every_step_and_leaves_no_trace(toml):
    draft = Tuning(WITH_FILE).trial()
    assert tomllib.loads(draft.files["run.toml"]) == tomllib.loads(TOML) | {
        "job": {"dump_folder": "/scratch"},
        "metrics": {"enable_tensorboard": False, "log_freq": 1},
        "checkpoint": {"enable": False},
    }
    assert "--local-ranks-filter" not in draft.command.words


def test_the_keys_of_an_early_release_are_read_and_written(toml):
    toml.write_text(TOML_OF_2024)
    tuning = Tuning(WITH_FILE)
    assert (
        tuning.baseline.label
        == "mb4 tp8+sp+overlap zero3 recompute-selective compile fp8-tensorwise"
    )
    assert tuning.stack.read().editable == {"recompute", "compile"}
    assert tomllib.loads(tuning.trial().files["run.toml"])["checkpoint"] == {
        "enable_checkpoint": False
    }


STAND_IN = """
import dataclasses, my_recipes

@dataclasses.dataclass
class Config:
    size: int = 1
    steps: int = 5

class ConfigManager:
    def parse_args(self, words):
        return Config(size=getattr(my_recipes, words[3]))
"""


@pytest.fixture
def own_python(here):
    """Return a torchrun whose first line names a Python that has a stand-in for torchtitan."""
    (here / "torchtitan").mkdir()
    (here / "torchtitan/config.py").write_text(STAND_IN)
    (here / "my_recipes.py").write_text("small = 2\n")
    (here / "torchrun").write_text(f"#!{sys.executable}\nraise SystemExit('It must not start.')\n")
    (here / "torchrun").chmod(0o755)
    return "./torchrun -m torchtitan.train --module my_recipes --config"


def test_the_users_python_is_asked_once_until_a_module_changes(here, own_python):
    command = parse_command([*own_python.split(), "small"])
    config = resolved_config(command)
    assert (config["size"], config["steps"], config[CHANGED]) == (2, 5, ["size"])
    assert resolved_config(command) is config
    (here / "my_recipes.py").write_text("small = 30\n")
    os.utime(here / "my_recipes.py", (1, 1))
    assert resolved_config(command)["size"] == 30
    assert not list(here.rglob("__pycache__"))


def test_a_config_that_does_not_load_gets_the_reason(own_python):
    with pytest.raises(BadInput, match=r"could not load .* has no attribute 'large'"):
        reading_of(f"{own_python} large")
    with pytest.raises(BadInput, match="No such file"):
        reading_of("/no/python -m torchtitan.train --module a --config b")


TREE_OF_0_4 = {
    "training": {
        "max_context_length": 2048,
        "num_tokens_per_microbatch_per_dp_rank": 4096,
        "num_tokens_per_train_step": -1,
    },
    "parallelism": {"pipeline_parallel_degree": 1},
    "optim": {"max_norm": 1.0},
    "model": {TYPE: "NewModel.Config"},
}
OF_0_4 = f"{TRAIN} --module mine --config small"


@pytest.fixture
def release_0_4(here, monkeypatch):
    monkeypatch.setattr(titan_stack, "resolved_config", lambda _: TREE_OF_0_4)


@pytest.mark.parametrize(
    ("line", "refusal"),
    [
        (f"export PYTHONPATH=/src; {OF_0_4}", "PYTHONPATH, which train.sh replaces"),
        (f"env PYTHONPATH=/src {OF_0_4}", "PYTHONPATH, which train.sh replaces"),
        (f"{OF_0_4} --resume-step 5", "cannot take --resume-step out of train.sh"),
    ],
)
def test_a_script_in_which_every_trial_of_0_4_would_fail_is_refused(
    here, release_0_4, line, refusal
):
    (here / "train.sh").write_text(f'{line} "$@"\n')
    with pytest.raises(BadInput, match=refusal):
        Tuning("bash train.sh", "model=llama3-8b").trial()


def test_a_script_may_add_to_the_path_and_be_given_a_step_to_resume(here, release_0_4):
    (here / "train.sh").write_text(f'export PYTHONPATH=/src:$PYTHONPATH; {OF_0_4} "$@"\n')
    trial = Tuning("bash train.sh --resume-step 5", "model=llama3-8b").trial()
    assert "--resume-step" not in trial.command.words
    assert "config.checkpointer = None" in trial.files["mine_edited.py"]


def test_an_unknown_model_of_0_4_is_asked_for_with_no_word_of_the_search(release_0_4):
    with pytest.raises(BadInput, match=r"do not give its model\. Add model="):
        Tuning(OF_0_4)


CONFIGS = {
    "dense": "--module llama3 --config llama3_8b --training.local_batch_size 4 "
    "--training.global_batch_size 64 --checkpoint.enable --metrics.enable_wandb "
    "--validator.enable activation-checkpoint:full",
    "moments": "--module llama3 --config llama3_8b "
    "--optimizer.implementation fused_opt_states_bf16",
    "experts": "--module qwen3 --config qwen3_moe_debug",
    "latent": "--module deepseek_v3 --config deepseek_v3_debugmodel",
    "windows": "--module gpt_oss --config gpt_oss_debugmodel",
    "fp8": "--module llama3 --config llama3_debugmodel_float8",
    "lora": "--module llama3 --config llama3_debugmodel_float8_emulate_lora",
}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Return each command's tuning and parameters, from what the real torchtitan makes of it."""
    commands = [f"{TRAIN} {flags}" for flags in CONFIGS.values()]
    launches = [{"argv": command.split(), "env": {}} for command in commands]
    findings, _ = run_parser("torchtitan_config", launches, tmp_path_factory.mktemp("titan"))
    assert [found["error"] for found in findings if "error" in found] == []
    results = {}
    for name, command, found in zip(CONFIGS, commands, findings, strict=True):
        with mock.patch.object(titan_stack, "resolved_config", return_value=found["tree"]):
            tuning = Tuning(command)
            tuning.stack.read()
        results[name] = tuning, found["parameters"]
    return results


@pytest.mark.heavy
def test_a_config_function_gives_the_model_the_job_and_the_recipe(real):
    for name in ("dense", "experts", "latent", "windows"):
        tuning, parameters = real[name]
        assert tuning.problem.model.parameters == parameters, name
    dense = real["dense"][0]
    assert dense.baseline.label == "mb4 zero3 recompute-full fused-loss cuda-graphs bf16"
    assert (dense.problem.job.global_batch, dense.problem.job.learning_rate) == (64, 3e-4)
    assert "No estimate includes" not in dense.notes
    assert dense.request.axes["cuda_graphs"] == (False, True)
    assert real["fp8"][0].baseline.format_name == "fp8-rowwise"
    lora = real["lora"][0]
    assert (lora.problem.job.lora_rank, lora.baseline.format_name) == (8, "fp8-tensorwise")


@pytest.mark.heavy
def test_16_bit_moments_are_read_and_edited_but_not_searched_unasked(real):
    narrow, dense = real["moments"][0], real["dense"][0]
    assert narrow.request.axes["optimizer_state_dtype"] == ("bf16",)
    assert "No estimate includes" not in narrow.notes
    assert dense.edits(optimizer_state_dtype="bf16") == {
        "optimizer.implementation": ("fused", "fused_opt_states_bf16")
    }


def test_the_modules_of_each_stage_are_its_stage_layers(here):
    first = ["tok_embeddings", *(f"layers.{number}" for number in range(18))]
    last = [*(f"layers.{number}" for number in range(18, 32)), "norm", "output"]
    (here / "run.toml").write_text(
        '[model]\nname = "llama3"\nflavor = "8B"\n[parallelism]\npipeline_parallel_degree = 2\n'
        f"module_fqns_per_model_part = {[first, last]}\n"
    )
    assert Tuning(WITH_FILE).baseline.stage_layers == "18/14"


def flattened(found):
    return {
        f"{section}.{key}": value
        for section, values in found.items()
        if isinstance(values, dict) and section not in ("dims", "linears", "activation_checkpoint")
        for key, value in values.items()
    } | {"dump_folder": found["dump_folder"]}


@pytest.mark.heavy
def test_torchtitan_parses_the_recipe_and_no_other_change(real, tmp_path):
    cases = []
    for name in ("dense", "experts"):
        tuning = real[name][0]
        cases += [
            (tuning, recipe, tuning.draft(recipe)) for recipe in [tuning.baseline, *tuning.drawn(4)]
        ]
    drafts = [*(draft for *_, draft in cases), real["dense"][0].trial()]
    findings, _ = run_parser("torchtitan", list(map(launch_of, drafts)), tmp_path)
    assert [found["error"] for found in findings if "error" in found] == []

    for (tuning, recipe, draft), found in zip(cases, findings, strict=False):
        if recipe == tuning.baseline:
            original = flattened(found)
        changed = {key: value for key, value in flattened(found).items() if value != original[key]}
        listed = {edit.key: edit.new for edit in draft.edits}
        listed.pop("activation_checkpoint.mode", None)
        assert changed == listed

        dims, training = found["dims"], found["training"]
        assert [dims[name] for name in ("tp", "cp", "pp", "ep")] == [
            recipe.tp,
            recipe.cp,
            recipe.pp,
            recipe.ep,
        ]
        assert found["recompute"].lower().startswith(recipe.recompute)
        loaded = training["local_batch_size"] * dims["dp_shard"] * dims["dp_replicate"]
        batch = loaded if training["global_batch_size"] < 0 else training["global_batch_size"]
        assert (batch, batch % loaded) == (tuning.problem.job.global_batch, 0)

    original, trial = flattened(findings[0]), flattened(findings[-1])
    assert {key: value for key, value in trial.items() if value != original[key]} == {
        "dump_folder": "/scratch",
        "metrics.log_freq": 1,
        "metrics.enable_tensorboard": False,
        "metrics.enable_wandb": False,
        "checkpoint.enable": False,
        "validator.enable": False,
        "profiler.enable_profiling": False,
    }
