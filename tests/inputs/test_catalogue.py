"""The catalogue's devices and cloud instances, and the names that they answer to."""

import pytest
import yaml

from autotune.inputs.config.cluster_checks import assumed_rates_note, check_ranges
from autotune.inputs.config.cluster_names import cluster_called
from autotune.inputs.config.clusters import build_cluster, cluster_section
from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.request import load_request, load_requests
from autotune.inputs.machine import catalogue
from autotune.inputs.machine.gpus import gpu_called
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB

PRESETS = find_presets()


def cluster_of(device, **stated):
    return build_cluster({"device": device, **stated}, PRESETS, here=False)[0]


def test_every_entry_is_complete_and_plausible():
    for name in set(PRESETS["cluster"]) - {"cpu", "local"}:
        cluster = cluster_of(name)
        assert check_ranges(cluster, {}, (), is_stored=False) == []
        assert assumed_rates_note(cluster) is None
        assert cluster.gemm_efficiency
        assert cluster.driver_names or cluster.platform not in ("cuda", "rocm")
        has_tf32 = cluster.platform == "cuda" and "bf16" in cluster.formats
        assert cluster.tf32_tflops or not has_tf32


def test_every_drivers_name_leads_to_its_own_device():
    for device in catalogue.device_names():
        for name in catalogue.entry_of(device).get("driver_names", ()):
            assert gpu_called(name).device == device
            assert cluster_called(name, PRESETS) == device


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA GeForce RTX 4090 D",
        "NVIDIA GeForce RTX 4070 SUPER",
        "NVIDIA GeForce RTX 5060",
        "NVIDIA H200 NVL",
        "NVIDIA H20-3e",
        "NVIDIA A800 80GB PCIe",
        "Tesla V100-PCIE-16GB",
        "Quadro RTX 6000",
        "NVIDIA A100-SXM4-80GB MIG 3g.40gb",
    ],
)
def test_a_relative_of_a_device_is_not_taken_for_it(name):
    assert gpu_called(name).device not in PRESETS["cluster"]


@pytest.mark.parametrize(
    ("typed", "preset"),
    [
        ("H100 SXM", "h100"),
        ("H100-SXM5-80GB", "h100"),
        ("A100 PCIe 80GB", "a100-80gb-pcie"),
        ("A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A10G", "a10g"),
        ("L4 24GB", "l4"),
        ("h20", "h20"),
        ("RTX 4090", "rtx4090"),
        ("4090", "rtx4090"),
        ("5060 Ti", "rtx5060ti"),
        ("RTX-A6000", "a6000"),
        ("rtxpro6000", "rtx-pro-6000"),
        ("V100 32GB", "v100"),
        ("7900 XTX", "rx7900xtx"),
        ("ml.g5.12xlarge", "g5.12xlarge"),
        ("standard_nd96isr_h100_v5", "Standard_ND96isr_H100_v5"),
        ("ND96asr v4", "Standard_ND96asr_v4"),
    ],
)
def test_the_usual_spellings_are_understood(typed, preset):
    assert cluster_called(typed, PRESETS) == preset


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("a100", "Choose from: a100-40gb, a100-40gb-pcie, a100-80gb, a100-80gb-pcie."),
        ("V100 PCIe", "The catalogue has v100, v100-16gb."),
        ("ml.g5.2xlarge", "The catalogue has g5.12xlarge, g5.48xlarge, g5.xlarge."),
        ("tpu-v5p", "`autotune presets cluster` lists"),
    ],
)
def test_an_unclear_name_gets_a_choice(typed, message):
    with pytest.raises(BadInput) as error:
        load_request(["model=gpt2", f"cluster={typed}"])
    assert message in str(error.value)


def test_an_instance_has_its_devices_figures_and_its_own_node():
    requests = load_requests(["model=gpt2", "cluster=ml.g5.12xlarge,A10G", "cluster.devices=8"])
    instance, device = (request.problem.cluster for request in requests)
    assert (instance.label, instance.nodes) == ("8 x a10g (g5.12xlarge)", 2)
    assert (instance.fabric, instance.host_memory_bytes) == ("efa", 192 * GIB)
    assert instance.bf16_tflops == device.bf16_tflops == 70
    assert cluster_of("g5.12xlarge", devices=8) == instance


def test_a_presets_own_name_reads_no_other_file():
    catalogue.entry_of.cache_clear()
    load_request(["model=gpt2", "cluster=g5.12xlarge"])
    assert catalogue.entry_of.cache_info().currsize == 0


def test_a_stored_sweep_keeps_the_name_that_it_knew_its_device_by():
    section = cluster_section(cluster_of("t4")) | {"device": "tesla-t4"}
    assert build_cluster(section, PRESETS, here=False)[0].device == "tesla-t4"


def test_a_users_older_preset_wins_over_a_newer_device(tmp_path):
    (tmp_path / "cluster").mkdir()
    own = dict(catalogue.entry_of("l4"), bf16_tflops=100)
    (tmp_path / "cluster/l4.yaml").write_text(yaml.safe_dump(own))
    request = load_request(["model=gpt2", "cluster=g6.12xlarge"], config_dir=tmp_path)
    assert request.problem.cluster.bf16_tflops == 100
