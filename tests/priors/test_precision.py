"""Which formats are searched where, which matrices they reach, and what they are estimated at."""

import pytest

from autotune.planning.history import read_past
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.quantised import kept_in_bf16
from autotune.tuning.preflight import find_candidates
from support.requests import explained, memory_of, request_of, step_s

LLAMA = (
    "model=llama3-8b job.seq_len=8192 recipe.zero=3 recipe.compile=true recipe.tp=1 "
    "recipe.pp=1 recipe.cp=1"
)
FP8 = f"{LLAMA} cluster=h100 recipe.precision=fp8"


def searched(words):
    observer, notes = Observer(), []
    observer.note = notes.append
    grid = find_candidates(request_of(words), observer).surrogate.prior.grid
    rows, _ = grid.distinct(["precision", "scaling"])
    return {
        "-".join(filter(None, grid.row(row, ["precision", "scaling"]).values())) for row in rows
    }, notes


def kept(words):
    estimate = explained(words).estimate
    return {
        name: reason
        for reason, names in kept_in_bf16(estimate.problem, estimate.recipe).items()
        for name in names
    }


@pytest.mark.parametrize(
    ("words", "formats", "left_out"),
    [
        ("cluster=v100", "fp16", []),
        (
            "cluster=a100-80gb precision=fp8",
            "bf16",
            ["fp8, which this a100-80gb does not run natively"],
        ),
        ("cluster=h100 precision=fp8", "bf16 fp8-tensorwise fp8-rowwise fp8-blockwise", []),
        ("cluster=h100 precision=mx", "bf16", ["mxfp4, mxfp8, which this h100 does not"]),
        ("cluster=h100 precision=mx trainer.emulate=true", "bf16 mxfp8 mxfp4", []),
        (
            "cluster=b200 precision=all",
            "fp32 bf16 fp8-tensorwise fp8-rowwise mxfp8 mxfp4 nvfp4",
            ["for Hopper alone"],
        ),
        ("cluster=b200 recipe.precision=mxfp8 recipe.scaling=null,floor", "mxfp8 mxfp8-floor", []),
    ],
)
def test_a_format_that_the_device_lacks_is_left_out_with_one_line(words, formats, left_out):
    found, notes = searched(f"model=gpt2 {words}")
    assert found == set(formats.split())
    assert all(reason in note for reason, note in zip(left_out, notes, strict=True))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cluster=cpu recipe.precision=fp8", "cpu lacks that format, and trainer.emulate is off"),
        ("cluster=h100 recipe.precision=fp8 recipe.scaling=floor", "by tensor, by row or by block"),
        ("cluster=h100 recipe.precision=fp8 recipe.tp_overlap=true", "a cast would stand between"),
        ("cluster=h100 recipe.precision=fp8 model.hidden=264 model.head_dim=32", "stay in BF16"),
        ("cluster=h100 recipe.bf16_last_layers=1", "only a precision under 16 bits"),
        ("cluster=h100 recipe.precision=fp8 recipe.bf16_last_layers=4", "below model.layers=4"),
        ("cluster=v100 recipe.master_weights=false", "underflow in fp16"),
    ],
)
def test_what_trials_cannot_run_is_refused_with_the_reason(words, message):
    with pytest.raises(BadInput, match=message):
        searched(f"model=tiny {words}")


def test_a_profile_that_lists_fp8s_scalings_still_has_the_mx_formats():
    words = "model=llama3-8b cluster=b200 framework=megatron recipe.precision=mxfp8"
    assert explained(words).estimate.recipe.scaling is None
    with pytest.raises(BadInput, match="megatron does not have it"):
        explained(f"{words} recipe.scaling=floor")


def test_small_misaligned_and_last_layers_stay_in_bf16():
    assert list(kept(FP8)) == ["head"]
    assert kept(f"{FP8} recipe.scaling=rowwise") | {"head": None} == {
        "head": None,
        **dict.fromkeys(["attention.key", "attention.value"], "too small to win back their casts"),
    }
    assert (
        "multiples of 128"
        in kept(f"{FP8} recipe.scaling=blockwise model.ffn_hidden=14400")["mlp.down"]
    )
    assert list(kept(f"{FP8} recipe.bf16_last_layers=2")) == ["head", "layer 30", "layer 31"]
    assert list(kept("model=tiny cluster=h100 recipe.precision=fp8")) == [
        "head"
    ]  # none would gain, so all run
    assert kept(f"{LLAMA} cluster=h100") == {}


@pytest.mark.parametrize("framework", ["native", "torchtitan framework.target=null"])
def test_the_gain_shrinks_with_the_layers_that_are_left_in_bf16(framework):
    bf16, half, fp8 = (
        step_s(f"{words} framework={framework}")
        for words in (f"{LLAMA} cluster=h100", f"{FP8} recipe.bf16_last_layers=16", FP8)
    )
    assert fp8 < 0.9 * bf16 and half == pytest.approx((bf16 + fp8) / 2, rel=0.02)


def test_an_emulated_format_is_never_estimated_as_a_native_one():
    mxfp8 = f"{LLAMA} recipe.precision=mxfp8 trainer.emulate=true"
    assert step_s(f"{mxfp8} cluster=b200") < step_s(f"{LLAMA} cluster=b200")
    assert step_s(f"{mxfp8} cluster=h100") > 5 * step_s(f"{LLAMA} cluster=h100")
    on_cpu = "model=tiny cluster=cpu cluster.formats=fp32 trainer.emulate=true recipe.precision="
    assert (
        step_s(f"{on_cpu}fp32")
        < step_s(f"{on_cpu}mxfp8")
        < step_s(f"{on_cpu}nvfp4")
        < 6 * step_s(f"{on_cpu}fp32")
    )


def test_a_price_says_whether_it_is_of_emulation():
    blockwise = f"{LLAMA} cluster=b200 recipe.precision=fp8 recipe.scaling=blockwise"
    unasked, asked = (
        explained(f"{blockwise} trainer.emulate={flag}").estimate for flag in ("false", "true")
    )
    assert (unasked.to_json()["emulated"], asked.to_json()["emulated"]) == (False, True)
    assert (
        unasked.prediction.step_time_s
        < step_s(f"{LLAMA} cluster=b200")
        < asked.prediction.step_time_s
    )


@pytest.mark.parametrize(
    ("formats", "emulated", "counts"),
    [("fp32", "true", 1), ("fp32,bf16", "true", 0), ("fp32,bf16", "false", 1)],
)
def test_an_emulated_run_is_history_only_where_the_format_is_emulated(
    here, formats, emulated, counts
):
    (here / "runs.csv").write_text(
        "framework,layers,hidden,heads,ffn_hidden,vocab,seq_len,global_batch,device,devices,"
        "precision,emulated,step_time_s\n"
        f"native,4,256,8,704,2048,128,16,cpu,2,bf16,{emulated},1\n"
    )
    problem = request_of(f"model=tiny cluster=cpu cluster.formats={formats}").problem
    assert len(read_past(problem, ["runs.csv"], print)) == counts


def test_each_choice_beyond_the_matmuls_is_estimated():
    default = f"{LLAMA} cluster=h100 cluster.devices=16 cluster.nic_gbps_per_node=100"
    state, reduced = memory_of(default), memory_of(f"{default} recipe.master_weights=false")
    assert (reduced["weights"], reduced["optimizer"]) == pytest.approx(
        (state["weights"] / 2, state["optimizer"] / 2)
    )
    assert memory_of(f"{default} recipe.optimizer=adamw8bit")["optimizer"] == pytest.approx(
        state["optimizer"] / 4, rel=0.02
    )
    assert step_s(f"{default} recipe.optimizer=adamw8bit") < step_s(default)
    assert step_s(f"{default} recipe.grad_dtype=bf16") < 0.9 * step_s(default)
