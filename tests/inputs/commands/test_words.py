"""A command is split into its parts, and a draft changes only what it is told to."""

import shlex
from pathlib import Path

import pytest
import yaml

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.launchers import Ranks, launched_ranks, use_port
from autotune.inputs.commands.outputs import output_folders
from autotune.inputs.commands.words import parse_command
from autotune.schema.errors import BadInput


def parsed(text):
    return parse_command(shlex.split(text))


@pytest.mark.parametrize(
    ("text", "launcher", "program", "arguments"),
    [
        ("python train.py --lr -1e-3", None, "train.py", "--lr -1e-3"),
        ("A=1 uv run python3.12 -u -X dev -m pkg.train -v", None, "pkg.train", "-v"),
        ("srun -N 2 torchrun --standalone --nproc-per-node 8 t.py x", "torchrun", "t.py", "x"),
        ("python -m torch.distributed.run --nnodes=2 -m pkg.t --a 1", "torchrun", "pkg.t", "--a 1"),
        ("accelerate launch --multi_gpu t.py --deepspeed d", "accelerate", "t.py", "--deepspeed d"),
        ("deepspeed --num_gpus 4 t.py --deepspeed d", "deepspeed", "t.py", "--deepspeed d"),
        ("/env/bin/trl sft --config python", None, "/env/bin/trl", "sft --config python"),
        (
            "bash train.sh --launcher torchrun t.py",
            None,
            "bash",
            "train.sh --launcher torchrun t.py",
        ),
        ("conda run -n trl python t.py -v", None, "t.py", "-v"),
        ("srun -J sft.sub python t.py -v", None, "t.py", "-v"),
        ("deepspeed --hostfile hosts.slurm --num_gpus 4 t.py -v", "deepspeed", "t.py", "-v"),
        ("uv run --no-sync trl sft", None, "trl", "sft"),
        ("accelerate launch --a_new_switch t.py --a 1", "accelerate", "t.py", "--a 1"),
        ("./train.py --engine deepspeed --x", None, "./train.py", "--engine deepspeed --x"),
    ],
)
def test_the_program_is_found_behind_any_launcher(text, launcher, program, arguments):
    command = parsed(text)
    assert (command.launcher, command.program) == (launcher, program)
    assert list(command.arguments) == arguments.split()
    assert list(command.words) == text.split()


@pytest.mark.parametrize(
    ("text", "title"), [("python code/t.py", "t.py"), ("bash jobs/sft.slurm 4", "sft.slurm")]
)
def test_a_command_is_called_by_its_script(text, title):
    assert parsed(text).title == title


@pytest.mark.parametrize("text", ["", "A=1", "torchrun --nproc-per-node 2", "python -u"])
def test_a_command_without_a_program_is_refused(text):
    with pytest.raises(BadInput, match=r"after --|names no script"):
        parsed(text)


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        ("torchrun t.py", Ranks(1, 1)),
        ("torchrun --nproc_per_node=4 --nnodes 1:2 t.py", Ranks(8, 4)),
        ("torchrun --nproc-per-node gpu t.py", Ranks()),
        ("deepspeed --num_gpus 2 t.py", Ranks(2, 2)),
        ("NPROC_PER_NODE=4 swift sft", Ranks(4, 4)),
        ("trl sft", Ranks()),
    ],
)
def test_the_ranks_are_read_from_the_launcher(text, ranks):
    assert launched_ranks(parsed(text)) == ranks


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        ("--micro-batch=1 --x 2", 4, "--micro-batch=4 --x 2"),
        ("--micro_batch 1 --x --micro-batch 2 --y", 4, "--x --micro-batch 4 --y"),
        ("--x", 4, "--x --micro_batch 4"),
        ("--micro_batch 1 --x", None, "--x"),
        ("--micro_batch --x", False, "--micro_batch false --x"),
    ],
)
def test_a_flag_keeps_its_place_and_its_spelling(before, value, after):
    draft = Draft(parsed(f"python t.py {before}"), Path())
    draft.set_flag("--micro_batch", value)
    assert list(draft.command.arguments) == after.split()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("torchrun --master-port 1 -m t", "torchrun --master-port 7 -m t"),
        ("torchrun --standalone t.py", "torchrun --standalone t.py"),
        ("torchrun --rdzv-endpoint h:1 t.py", "torchrun --rdzv-endpoint h:7 --master_port 7 t.py"),
        ("accelerate launch -m t", "accelerate launch --main_process_port 7 -m t"),
        ("axolotl train a.yaml", "axolotl train a.yaml --main-process-port 7"),
    ],
)
def test_a_trial_beside_others_gets_its_own_port(before, after):
    draft = Draft(parsed(before), Path())
    use_port(draft, 7)
    assert " ".join(draft.command.words) == f"MASTER_PORT=7 PET_MASTER_PORT=7 {after}"


YAML = """\
# Above the marker.
---
# The first comment.
name: 'quoted'   # beside a value
rate: 2.0e-5
nothing: null
answer: no
flags: [a, b]
datasets:
  - path: one
    type: "two"

nested:
  size: 1  # to change
"""
TOML = '# A comment.\n[nested]\nsize = 1  # to change\nname = "é"\n'
JSON = '{\n    "name": "é",\n    "nested": {\n        "size": 1\n    }\n}\n'


@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("a.toml", TOML), ("a.json", JSON)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_copy_differs_only_in_the_edit(name, text, encoding, here):
    Path(name).write_text(text, encoding=encoding, newline="\r\n")
    draft = Draft(parsed(f"python t.py --config={name}"), here / "tuned")
    draft.copy_of(name).set("nested.size", 8)
    assert draft.files == {name: text.replace("1\n", "8\n").replace("1  #", "8  #")}
    assert draft.command.arguments == (f"--config={here / 'tuned' / name}",)


def test_the_comments_after_a_value_that_is_removed_or_replaced_are_kept(here):
    text = "flash: true\n\n# It diverged.\nrate: 1\nplugins:\n  - a  # ours\n# Keep it.\nseed: 1\n"
    Path("a.yaml").write_text(text)
    copy = Draft(parsed("t a.yaml"), here).copy_of("a.yaml")
    copy.set("flash", None)
    copy.set("plugins", ["a", "b"])
    assert yaml.safe_load(copy.text) == {"rate": 1, "plugins": ["a", "b"], "seed": 1}
    for kept in ("# It diverged.\nrate: 1\n", "# ours\n", "# Keep it.\nseed: 1\n"):
        assert kept in copy.text


def test_a_removed_keys_anchor_still_serves_another_key(here):
    Path("a.yaml").write_text("flash: &on true\nfused: *on\n")
    copy = Draft(parsed("t a.yaml"), here).copy_of("a.yaml")
    copy.set("flash", None)
    assert yaml.safe_load(copy.text) == {"fused": True}


def test_a_config_after_a_flags_value_stays_when_the_value_changes(here):
    draft = Draft(parsed("axolotl train --seed 1 a.yaml"), here)
    draft.set_flag("--seed", 2)
    assert draft.command.arguments == ("train", "--seed", "2", "a.yaml")


def test_the_last_of_a_repeated_key_counts_in_the_copy_too(here):
    Path("a.yaml").write_text("rate: 1\nsize: 1\nrate: 2\n")
    copy = Draft(parsed("t a.yaml"), here).copy_of("a.yaml")
    copy.set("size", 8)
    assert (copy.get("rate"), copy.text) == (2, "# rate: 1\nsize: 8\nrate: 2\n")


@pytest.mark.parametrize(
    ("name", "text", "folders"),
    [
        ("t.py", 'output_dir = f"runs/{name}/x"', ["runs/"]),
        ("t.py", 'save_dir = os.path.join("runs", name)', ["runs"]),
        ("t.py", 'out = f"{name}"; ckpt_path = "base.pt"; checkpoint_dir = "model"', []),
        ("t.sh", 'OUTPUT_DIR="runs"\nt --output_dir $OUTPUT_DIR a.log_dir=logs', ["runs", "logs"]),
        ("train", '#!/usr/bin/env bash\nt --save_dir "saved"', ["saved"]),
        ("RUN.SH", "t --save_dir saved", ["saved"]),
        (".env", "OUTPUT_DIR=runs", ["runs"]),
        ("t.yaml", "training:\n  checkpoint_dir: saved\n", ["saved"]),
    ],
)
def test_an_output_may_be_named_indirectly_and_a_model_is_not_one(name, text, folders, here):
    Path("model").mkdir()
    Path("model/config.json").touch()
    Path(name).write_text(text)
    assert output_folders([], [Path(name)]) == folders


def test_output_folders_are_found_in_flags_configs_and_code(here):
    Path("run.yaml").write_text("output_dir: from-yaml\ndata_dir: data\n")
    Path("t.py").write_text(
        'OUT_DIR = Path("from-constant")\nmodel_dir = "model"\n'
        'parser.add_argument("--save-dir", type=str, default="from-default")\n'
    )
    Path("t.sh").write_text('python t.py \\\n  --output_dir "from-shell" --input data\n')
    files = map(Path, ["run.yaml", "t.py", "t.sh", "missing.yaml"])
    assert sorted(output_folders(["--ckpt-dir=from-flag", "--input", "data"], files)) == [
        "from-constant",
        "from-default",
        "from-flag",
        "from-shell",
        "from-yaml",
    ]
