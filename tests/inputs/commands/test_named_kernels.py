"""A command's attention kernel and Muon's layout are read, left alone, and edited when asked."""

import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.inputs.commands.torchtitan.model import parts_of
from autotune.inputs.commands.torchtitan.probe import TYPE
from autotune.inputs.commands.torchtitan.resolve import resolved_config
from autotune.schema.errors import BadInput
from support.exports import targets_environment
from support.launches import LLAMA_FLAGS, TORCHRUN, Tuning

LLAMA = f"{TORCHRUN} pretrain_gpt.py {LLAMA_FLAGS} --micro-batch-size 1 --global-batch-size 128"
FLASH3 = "--attention-backend flash --flash-attention-version 3"
MUON = "--optimizer muon --use-distributed-optimizer"


def kept_attention(request):
    kept = request.kept.arguments if request.kept else {}
    return {name: value for name, value in kept.items() if "attention" in name}


@pytest.mark.parametrize(
    ("flags", "kernel", "kept"),
    [
        (FLASH3, "flash3", {}),
        ("--attention-backend fused", "cudnn", {}),
        ("--attention-backend flash", "flash", {"attention_backend": "flash"}),
        ("--flash-attention-version 2", "flash", {"flash_attention_version": 2}),
    ],
)
def test_a_flag_is_either_the_kernel_or_kept_and_comes_back_untouched(flags, kernel, kept):
    tuning = Tuning(f"{LLAMA} {flags}")
    assert (tuning.baseline.attention_kernel, kept_attention(tuning.request)) == (kernel, kept)
    assert tuning.request.axes["attention_kernel"] == (kernel,)
    assert tuning.edits(micro_batch=2) == {"--micro-batch-size": (1, 2)}
    assert "these flags" not in tuning.notes


def test_fused_attention_is_not_taken_for_cudnn_on_an_amd_gpu():
    tuning = Tuning(f"{LLAMA} --attention-backend fused", "cluster=mi300x")
    assert tuning.baseline.attention_kernel == "flash"
    assert kept_attention(tuning.request) == {"attention_backend": "fused"}
    assert "estimated as flash" in tuning.notes
    assert tuning.edits(micro_batch=2) == {"--micro-batch-size": (1, 2)}


def test_another_kernel_changes_its_flags_and_the_variables_that_megatron_checks():
    tuning = Tuning(f"NVTE_FUSED_ATTN=0 {LLAMA} {FLASH3}")
    assert tuning.edits(attention_kernel="flash2") == {"--flash-attention-version": (3, 2)}
    assert tuning.edits(attention_kernel="cudnn") == {
        "--attention-backend": ("flash", "fused"),
        "--flash-attention-version": (3, None),
        "NVTE_FUSED_ATTN": ("0", "1"),
    }


def test_auto_tries_cudnn_where_a_kept_flag_rules_it_out_of_flash():
    tuning = Tuning(f"{LLAMA} --attention-backend flash", "recipe.attention_kernel=auto")
    assert {"flash", "flash3", "cudnn"} <= set(tuning.request.axes["attention_kernel"])
    assert tuning.edits(attention_kernel="cudnn") == {"--attention-backend": ("flash", "fused")}


def test_a_release_without_the_version_flag_is_not_given_it(here):
    (here / "megatron/core/transformer").mkdir(parents=True)
    (here / "megatron/core/transformer/transformer_config.py").write_text("attention_backend")
    with pytest.raises(BadInput, match="Legal values: flash,cudnn,math"):
        Tuning(LLAMA).draft(attention_kernel="flash3")


def test_muons_layout_is_read_and_the_compact_one_is_also_tried_balanced():
    padded = Tuning(f"{LLAMA} {MUON}")
    assert padded.baseline.balanced_muon
    assert padded.edits(balanced_muon=False) == {"--layer-wise-param-layout": ("padded", "compact")}
    compact = Tuning(f"{LLAMA} {MUON} --layer-wise-param-layout compact")
    assert compact.request.axes["balanced_muon"] == (False, True)
    assert compact.edits(balanced_muon=True) == {"--layer-wise-param-layout": ("compact", None)}


def test_dist_muon_is_zero_1():
    tuning = Tuning(f"{LLAMA} --optimizer dist_muon")
    assert (tuning.baseline.zero, tuning.baseline.balanced_muon) == (1, True)
    assert tuning.edits(zero=0, balanced_muon=False) == {"--optimizer": ("dist_muon", "muon")}


@pytest.mark.parametrize("flags", ["", FLASH3, "--attention-backend flash"])
def test_the_kernels_flags_and_variables_stay_unless_it_is_searched(flags):
    tuning = Tuning(f"NVTE_FLASH_ATTN=1 NVTE_FUSED_ATTN=0 NVTE_FLASH_ATTN_V2=0 {LLAMA} {flags}")
    keys = {edit.key for recipe in tuning.drawn(8) for edit in tuning.draft(recipe).edits}
    assert keys and not [key for key in keys if re.search("attention|_ATTN", key)]


def test_a_flex_flavor_in_a_toml_file_is_read(here):
    (here / "run.toml").write_text('[model]\nname = "llama3"\nflavor = "8B_flex"\n')
    tuning = Tuning(f"{TORCHRUN} -m torchtitan.train --job.config_file run.toml")
    assert tuning.baseline.attention_kernel == "flex"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("release", "config", "kernel", "classes"),
    [
        (None, "llama3 --config llama3_debugmodel", "flash3", {"VarlenAttention.Config"}),
        pytest.param(
            "torchtitan-0.4",
            "torchtitan_recipes.tests.models.deepseek_v3 --config deepseek_v3_debugmodel",
            "flex",
            {"MLAAttention.Config", "FlexInnerAttention.Config"},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_torchtitan_loads_the_edited_back_end(here, monkeypatch, release, config, kernel, classes):
    monkeypatch.setenv("PYTHONPATH", targets_environment(release)["PYTHONPATH"])
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    command = f"torchrun --nproc-per-node 8 -m torchtitan.train --module {config}"
    tuning = Tuning(command, "recipe.attention_kernel=auto")
    assert tuning.baseline.attention_kernel == "flash"
    repeat = "flex" if kernel == "flash3" else "flash3"
    assert repeat not in tuning.problem.framework.choices["attention_kernel"]
    with pytest.raises(BadInput, match="attention already, so write flash"):
        Tuning(command, f"recipe.attention_kernel={repeat},{kernel}")
    assert list(tuning.draft().command.words) == shlex.split(command)
    with pytest.raises(BadInput, match="the device decides"):
        tuning.draft(replace(tuning.baseline, attention_kernel="flash4"))

    draft = tuning.draft(replace(tuning.baseline, attention_kernel=kernel, micro_batch=1))
    tuning.stack.isolate(draft, here / "scratch")
    draft.folder.mkdir()
    for name, text in draft.files.items():
        (draft.folder / name).write_text(text)
    kernels = [part.get("inner_attention") for part in parts_of(resolved_config(draft.command))]
    assert {found[TYPE] for found in kernels if found} == classes
