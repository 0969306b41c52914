"""An export writes a hyperparameter if the user stated it, and never from our defaults."""

import json
import re

import pytest
import yaml

from autotune.frameworks.launch import LAUNCH
from autotune.frameworks.legality import completed
from autotune.inputs.config.request import load_request
from autotune.inputs.config.saved_config import to_config
from autotune.schema.errors import BadInput
from autotune.schema.run import Run
from autotune.storage.identity import identity_of
from autotune.tuning.runners.command.trial_command import trial_command
from support.exports import exported
from support.requests import request_of

JOB = (
    "model=llama3-8b model.layers=2 cluster=h100 cluster.devices=2 job.seq_len=512 "
    "job.global_batch=4 parallelism=none memory=none"
)
AT_OUR_DEFAULTS = "job.learning_rate=3e-4 job.adam_eps=1e-8 job.grad_clip=1"
HYPERPARAMETER = re.compile(
    r"\blr\b|learning.rate|beta|(?<![.\w])eps\b|adam.eps|decay|clip|max_norm|grad_norm|seed"
    r"|alpha|dropout|momentum|lora_r\b|lora_target"
)
WRITTEN = {
    "megatron": ["--lr 0.0003", "--adam-eps 1e-08", "--clip-grad 1.0", "--seed 7"],
    "torchtitan": ["lr=0.0003", "eps=1e-08", "max_norm=1.0", "seed=7"],
    "deepspeed": ['"lr": 0.0003', '"eps": 1e-08', '"gradient_clipping": 1.0'],
    "transformers": [
        "--learning_rate 0.0003",
        "--adam_epsilon 1e-08",
        "--max_grad_norm 1.0",
        "--seed 7",
    ],
}
FRAMEWORKS = [*WRITTEN, "transformers job.adapter=qlora", "megatron recipe.optimizer=muon"]


def hyperparameters_in(files):
    lines = [line for text in files.values() for line in text.splitlines()]
    settings = [line for line in lines if not line.startswith("#") and '"auto"' not in line]
    return [line.strip() for line in settings if HYPERPARAMETER.search(line)]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_an_export_leaves_all_that_was_not_stated_to_the_user(tmp_path, framework):
    result = exported(f"{JOB} framework={framework}", tmp_path)
    assert hyperparameters_in(result.files) == []
    assert "your own data, tokenizer, learning rate, Adam's" in " ".join(result.launch.changes)


@pytest.mark.parametrize("framework", WRITTEN)
def test_a_trial_gets_none_either(tmp_path, framework):
    words = [*JOB.split(), f"framework={framework}", "trainer.command=train.py {flags}"]
    request = load_request(words)
    recipe = completed(request.problem, {"precision": "bf16"})
    command, files = trial_command(request, recipe, tmp_path)
    flags = "\n".join(word for word in command.words if word.startswith("--"))
    assert hyperparameters_in(files | {"flags": flags}) == []


@pytest.mark.parametrize("framework", WRITTEN)
def test_a_typed_value_is_written_even_if_it_is_our_default(tmp_path, framework):
    result = exported(f"{JOB} {AT_OUR_DEFAULTS} job.seed=7 framework={framework}", tmp_path)
    text = "".join(result.files.values())
    assert [setting for setting in WRITTEN[framework] if setting not in text] == []
    assert "learning rate" not in " ".join(result.launch.changes)


@pytest.mark.parametrize(
    ("framework", "setting"),
    [
        ("megatron", "--clip-grad 0.0"),
        ("torchtitan", "max_norm=float('inf')"),
        ("deepspeed", '"gradient_clipping": 0.0'),
        ("transformers", "--max_grad_norm 0.0"),
    ],
)
def test_clipping_that_is_turned_off_is_written(tmp_path, framework, setting):
    result = exported(f"{JOB} job.grad_clip=null framework={framework}", tmp_path)
    assert setting in "".join(result.files.values())


def test_a_stated_adapter_is_written_without_an_alpha(tmp_path):
    adapter = "job.adapter=lora job.lora_rank=16 job.lora_targets=all"
    files = exported(f"{JOB} {adapter} framework=transformers", tmp_path).files
    lora = {key: value for key, value in yaml.safe_load(files["trl.yaml"]).items() if "lora" in key}
    assert lora == {"lora_r": 16, "lora_target_modules": "all-linear"}


def test_what_megatron_cannot_start_with_is_listed(tmp_path):
    result = exported(f"{JOB} job.seed=0 framework=megatron", tmp_path)
    changes = " ".join(result.launch.changes)
    assert "Add --lr" in changes and "refuses job.seed=0" in changes
    assert "--seed" not in result.files[LAUNCH]


def test_only_a_trial_gives_deepspeed_an_optimizer_unasked(tmp_path):
    words = f"{JOB} framework=deepspeed"
    result = exported(words, tmp_path)
    assert "optimizer" not in json.loads(result.files["ds_config.json"])
    request = load_request([*words.split(), "trainer.command=train.py {flags}"])
    _, files = trial_command(request, result.estimate.recipe, tmp_path)
    assert json.loads(files["ds_config.json"])["optimizer"] == {"type": "AdamW", "params": {}}


def test_a_saved_config_and_a_run_file_remember_what_was_stated(tmp_path):
    request = request_of(f"{JOB} job.seed=0")
    path = tmp_path / "saved.yaml"
    path.write_text(yaml.safe_dump(to_config(request)))
    job = load_request([str(path), "job.grad_clip=1"]).problem.job
    assert job.states("seed") and job.states("grad_clip") and not job.states("learning_rate")
    run = request.run(completed(request.problem, {}))
    assert Run.from_json(json.loads(json.dumps(run.to_json()))).problem.job.stated == ("seed",)


def test_stating_a_default_makes_no_other_sweep():
    assert identity_of(request_of(f"{JOB} {AT_OUR_DEFAULTS}")) == identity_of(request_of(JOB))


def test_only_a_hyperparameter_can_be_listed_as_stated():
    with pytest.raises(BadInput, match=r"job\.stated has sead.*seed"):
        request_of(f"{JOB} job.stated=[sead]")
