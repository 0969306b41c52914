"""Settings that parse, and cannot be what was meant."""

import pytest

import autotune
from autotune.inputs.config.overrides import parse_overrides
from autotune.inputs.config.request import load_request, load_requests
from autotune.inputs.config.saved_config import to_config
from autotune.inputs.machine import host
from autotune.inputs.machine.gpus import Gpu
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB
from autotune.storage.files import write_yaml

CARD = "device: p40\nplatform: cuda\ndevices: 1\nmemory: 22GiB\n"


def load(words, **options):
    return load_request(words.split(), **options)


def value_of(word):
    [value] = parse_overrides([word], []).values.values()
    return value


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("cluster.gemm_efficiency=65", "For 65%, write 0.65"),
        ("cluster.attention_efficiency=1.01", "at most 1"),
        ("cluster.link_efficiency=2", "at most 1"),
        ("cluster.sustained_share=120%", "at most 1"),
        ("cluster.flash2_share=-0.5", "greater than 0"),
        ("cluster.bf16_tflops=989e12", "Give it in TFLOPS"),
        ("cluster.memory_gb_per_s=3.35", "Give it in GB/s"),
        ("cluster.link_gb_per_s=450000", "Give it in GB/s"),
        ("cluster.nic_gbps_per_node=4e11", "Give it in Gb/s"),
        ("cluster.power_w=0.7", "Give it in watts"),
        ("gate.loss_tolerance=5", "at most 1"),
        ("gate.max_angle_degrees=300", "at most 180"),
    ],
)
def test_a_figure_outside_its_physical_range_is_refused(setting, message):
    with pytest.raises(BadInput, match=f"{setting.split('=')[0]}=.*{message}"):
        load(f"cluster=h100 {setting}")


def test_a_share_may_be_a_percentage_and_a_file_is_checked_too(here):
    assert load("cluster=h100 cluster.gemm_efficiency=70%").problem.cluster.gemm_efficiency == 0.7
    (here / "ours.yaml").write_text("device: h100\ngemm_efficiency: 1.5\n")
    with pytest.raises(BadInput, match=r"ours.yaml, line 2: cluster.gemm_efficiency=1.5"):
        load("cluster=ours.yaml")


def test_what_a_calibration_or_a_sweep_saved_still_opens(here):
    config = to_config(load("cluster=rtx4090"))
    config["cluster"] |= {"gemm_efficiency": 1.08, "link_efficiency": 9.0}
    write_yaml(here / "config.yaml", config)
    request = load("config.yaml")
    assert (request.problem.cluster.link_efficiency, len(request.notes)) == (9, 2)
    config["cluster"]["gemm_efficiency"] = 70
    write_yaml(here / "config.yaml", config)
    with pytest.raises(BadInput, match="at most 1"):
        load("config.yaml")
    (here / "sweep.json").write_text("{}")
    assert "gemm_efficiency=70" in load(".").notes[0]
    with pytest.raises(BadInput, match="at most 1"):
        load(". cluster.link_efficiency=80")


@pytest.mark.parametrize(
    "word",
    [
        "cluster.devices=16,384",
        "cluster.devices=1,024",
        "cluster.devices=24,576",
        "cluster.devices=1,536",
        "cluster.devices=2,500",
        "cluster.devices=100,000",
        "cluster.devices=512,1,024",
        "cluster.devices=8,192,16,384",
        "model.hidden=12,288",
        "model.vocab=128,256",
        "model.ffn_hidden=14,336",
        "job.seq_len=131,072",
        "model.rope_theta=500,000.0",
        "recipe.extra.buffer=1,000",
    ],
)
def test_a_number_with_thousands_separators_is_ambiguous(word):
    with pytest.raises(BadInput, match="is ambiguous"):
        value_of(word)


@pytest.mark.parametrize(
    "text",
    [
        "8,16",
        "64,128",
        "128,256",
        "8,512",
        "96,192",
        "256,128",
        "100,200",
        "8,16,384",
        "64,128,256",
        "512,1024",
    ],
)
def test_a_real_list_is_a_list(text):
    assert value_of(f"cluster.devices={text}") == [int(number) for number in text.split(",")]


def test_brackets_and_pythons_lists_always_mean_a_list():
    requests = load_requests(["cluster=h100", "cluster.devices=[16,384]"])
    assert [request.problem.cluster.devices for request in requests] == [16, 384]
    plan = autotune.plan(
        {"cluster.devices": [8, 192]}, model="gpt2", cluster="h100", parallelism="none"
    )
    assert len(plan.clusters) == 2
    with pytest.raises(BadInput, match="thousands separator"):
        load("cluster=h100 job.lengths=4,096")


@pytest.mark.parametrize(
    ("devices", "seq_len", "batch"),
    [(8, 8192, 64), (2048, 8192, 2048), (12288, 8192, 2048), (1024, 2**20, 16)],
)
def test_the_default_batch_stays_within_16m_tokens(devices, seq_len, batch):
    request = load(f"model=llama3-70b cluster=h100 cluster.devices={devices} job.seq_len={seq_len}")
    assert request.problem.job.global_batch == batch
    assert any("job.global_batch is not set" in note for note in request.notes) == (batch < devices)


def test_a_batch_is_asked_for_when_no_default_one_divides_the_devices():
    with pytest.raises(BadInput, match=r"job.global_batch must be set"):
        load(f"cluster=h100 cluster.devices={8 * 2053} job.seq_len=8192")


@pytest.mark.parametrize(
    "files",
    [
        {"parallelism/mine": "[mine]"},
        {
            "parallelism/mine": "[other@_here_, _self_]",
            "parallelism/other": "[third]",
            "parallelism/third": "[mine]",
        },
        {"parallelism/mine": "[{/memory@_here_: other}]", "memory/other": "[/parallelism/mine]"},
    ],
)
def test_presets_that_build_on_themselves_are_named(here, files):
    for name, defaults in files.items():
        (here / name).parent.mkdir(exist_ok=True)
        (here / f"{name}.yaml").write_text(f"# @package recipe\ndefaults: {defaults}\nzero: 3\n")
    with pytest.raises(BadInput, match="cannot build on itself") as raised:
        load("cluster=h100 parallelism=mine", config_dir=here)
    assert all(f"{name}.yaml" in str(raised.value) for name in files)
    assert load("cluster=h100", config_dir=here).problem.cluster.device == "h100"


def test_a_gpu_outside_the_catalogue_is_asked_for_its_formats_and_rates(here):
    (here / "card.yaml").write_text(CARD)
    with pytest.raises(
        BadInput, match=r"(?s)cluster.formats.*cluster.bf16_tflops.*cluster.memory_gb_per_s"
    ):
        load("cluster=card.yaml")
    with pytest.raises(BadInput, match=r"cluster.fp32_tflops"):
        load("cluster=card.yaml cluster.formats=fp32")
    described = (
        "cluster=card.yaml cluster.formats=fp32,fp16 "
        "cluster.bf16_tflops=65 cluster.memory_gb_per_s=320"
    )
    assert (load(described).axes["precision"], load(described).notes) == (("fp16",), ())
    [note] = load(f"{described} cluster.devices=8 cluster.devices_per_node=4").notes
    assert "cluster.link_gb_per_s, cluster.nic_gbps_per_node" in note


def test_calibrating_an_unknown_gpu_needs_only_its_formats(here):
    (here / "card.yaml").write_text(CARD + "formats: [fp32, fp16]\n")
    assert load("cluster=card.yaml", cached_rates=False).notes == ()


def test_an_unknown_local_gpu_awaits_calibration_and_its_saved_config_opens(here, monkeypatch):
    monkeypatch.setattr(host, "gpus", lambda: (Gpu("Tesla T10", "cuda", 15 * GIB, False, (7, 5)),))
    request = load("cluster=local")
    assert request.awaits_calibration
    assert request.problem.cluster.formats == ("fp32", "fp16")
    write_yaml(here / "saved.yaml", to_config(request))
    assert "Predictions assume" in request.notes[0]
    assert load("saved.yaml").notes == request.notes


def test_a_no_break_space_is_named_on_its_own_line(here):
    (here / "ours.yaml").write_text(
        "# Pasted\u00a0in\ndevice:\u00a0h100\ndevices: 16\n", encoding="utf-8"
    )
    with pytest.raises(BadInput, match="line 2, has a no-break space"):
        load("cluster=ours.yaml")
