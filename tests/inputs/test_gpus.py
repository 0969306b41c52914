"""Which device a GPU is, what it can run, and what happens when torch cannot use it."""

import os

import pytest

from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.request import load_request
from autotune.inputs.machine import gpu_drivers, host
from autotune.inputs.machine.gpu_drivers import DriverGpu
from autotune.inputs.machine.gpus import Gpu, gpu_called
from autotune.inputs.machine.torch_builds import suited_backend
from autotune.inputs.machine.torch_probe import UnusableGpu
from autotune.schema import cgroups
from autotune.schema.units import GIB, MIB
from autotune.trainers.probe import has_kernels
from autotune.tuning.runners.devices import worker_group_limit
from support.machines import (
    H100,
    MI300X,
    V100,
    write_nvidia_smi,
    write_rocminfo,
    write_tool,
    write_torch,
)


def cluster_of(words):
    return load_request(["model=tiny", *words.split()]).problem.cluster


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Return a folder for the machine's fake tools and torch. The probe runs for real."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu_drivers, "KFD_DEVICE", tmp_path / "kfd")
    monkeypatch.setattr(gpu_drivers, "KFD_NODES", tmp_path / "nodes")
    for name in gpu_drivers.VISIBILITY_VARIABLES["rocm"]:
        monkeypatch.delenv(name, raising=False)
    write_tool(tmp_path, "nvidia-smi", "echo No devices were found; exit 6")
    write_tool(tmp_path, "rocminfo", "exit 1")
    host.gpus.cache_clear()
    yield tmp_path
    host.gpus.cache_clear()


def test_an_mi300x_without_its_name_has_the_catalogues_rates_and_fp8(fake):
    write_rocminfo(fake, "gfx942")
    write_torch(fake, hip="7.2.26015", gpus=[MI300X] * 8)
    cluster = cluster_of("cluster=local")
    assert (cluster.label, cluster.bf16_tflops, cluster.formats[-1]) == ("8 x mi300x", 1307, "fp8")


@pytest.mark.parametrize(
    ("torch", "gpu", "driver", "cause", "backend"),
    [
        ({}, H100, "580.65.06", "no code for any GPU", "cu130"),
        ({"hip": "7.2.1"}, H100, "575.57.08", "the other vendor's", "cu129"),
        ({"cuda": "13.0"}, H100, "535.104.05", "needs driver 580 or later", "cu126"),
        ({"cuda": "13.0", "gpus": [V100]}, V100, "580.65.06", "no kernels for Tesla V100", "cu126"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_an_error_with_a_suggestion(
    fake, torch, gpu, driver, cause, backend
):
    write_nvidia_smi(fake, gpu["name"], driver, f"{gpu['major']}.{gpu['minor']}")
    write_torch(fake, **torch)
    with pytest.raises(
        UnusableGpu, match=rf"(?s){gpu['name']}.*{cause}.*--torch-backend={backend}.*cluster=cpu"
    ):
        load_request([])
    assert cluster_of("cluster=cpu").platform == "cpu"
    assert cluster_of("cluster=b200").device == "b200"


@pytest.mark.parametrize(
    ("torch", "suggestion"),
    [({"cuda": "13.0"}, "scripts/setup"), ({"hip": "7.2.1"}, "groups render")],
)
def test_an_amd_gpu_that_torch_cannot_use_is_an_error_too(fake, torch, suggestion):
    write_rocminfo(fake, "gfx90a")
    write_torch(fake, **torch)
    with pytest.raises(UnusableGpu, match=rf"(?s)AMD gfx90a.*{suggestion}"):
        cluster_of("cluster=local")


def test_a_driver_that_awaits_a_restart_is_named(fake):
    write_tool(
        fake,
        "nvidia-smi",
        "echo Failed to initialize NVML: Driver/library version mismatch; exit 18",
    )
    write_torch(fake, cuda="13.0")
    with pytest.raises(UnusableGpu, match="Restart"):
        cluster_of("cluster=local")


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles"])
def test_hiding_the_gpus_gives_the_cpu(fake, monkeypatch, value):
    write_nvidia_smi(fake, H100["name"], "580.65.06", "9.0")
    write_torch(fake, cuda="13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert load_request([]).problem.cluster.platform == "cpu"


def test_naming_a_gpu_that_is_not_there_is_no_way_to_hide_them(fake, monkeypatch):
    write_nvidia_smi(fake, H100["name"], "580.65.06", "9.0")
    write_torch(fake, cuda="13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(UnusableGpu, match="CUDA_VISIBLE_DEVICES=7"):
        load_request([])


def test_the_kernel_lists_amd_gpus_but_for_a_processors_own_graphics(fake):
    for index, version in enumerate([0, 90010, 100306, 110000]):
        (fake / f"nodes/{index}").mkdir(parents=True)
        (fake / f"nodes/{index}/properties").write_text(
            f"simd_count 4\ngfx_target_version {version}\n"
        )
    assert gpu_drivers.driver_gpus() == []  # a container that was given no GPU
    (fake / "kfd").touch()
    assert [gpu.name for gpu in gpu_drivers.driver_gpus()] == ["gfx90a", "gfx1100"]


@pytest.mark.parametrize(
    "capability", [(6, 0), (7, 0), (7, 5), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0)]
)
@pytest.mark.parametrize("driver", [535, 570, 575, 580])
def test_the_chosen_build_has_kernels_for_the_gpu_by_torchs_own_table(capability, driver):
    import torch

    backend = suited_backend(
        [DriverGpu(platform="cuda", name="", driver=driver, capability=capability)]
    )
    cuda = {"default": "13.0", "cu129": "12.9", "cu126": "12.6"}[backend]
    compiled_for = [
        f"sm_{number}" for number in torch.cuda.PYTORCH_RELEASES_CODE_CC[cuda]["x86_64"]
    ]
    assert has_kernels({"platform": "cuda", "capability": capability}, compiled_for)
    assert driver >= 580 or cuda != "13.0"


def test_every_amd_gpu_of_the_catalogue_is_known_by_its_properties():
    names = [name for name in find_presets()["cluster"] if name.startswith("mi")]
    names.remove("mi350x")  # Only its name tells it from an MI355X.
    catalogue = [cluster_of(f"cluster={name}") for name in names]
    for cluster in catalogue:
        architecture = cluster.architecture
        units = cluster.compute_units
        memory_bytes = cluster.memory_bytes - 320 * MIB
        gpu = Gpu(
            "AMD Radeon Graphics",
            "rocm",
            memory_bytes,
            True,
            architecture=architecture,
            compute_units=units,
        )
        assert (gpu.device, tuple(gpu.formats)) == (cluster.device, cluster.formats)
        name_in_a_trial = f"{gpu.name} ({architecture}, {units} CUs, {memory_bytes // MIB} MiB)"
        assert gpu_called(name_in_a_trial).device == cluster.device


@pytest.mark.parametrize(
    ("name", "architecture", "units", "gib", "device", "last_format"),
    [
        ("AMD Instinct MI350X", "gfx950", 256, 288, "mi350x", "mxfp4"),
        ("AMD Instinct MI300X", "gfx942", 38, 24, "amd-instinct-mi300x", "fp8"),  # a partition
        ("AMD Radeon Graphics", "gfx942", 80, 192, "amd-radeon-graphics", "fp8"),
        ("", "gfx90a", 120, 64, "amd-gfx90a", "fp16"),
        ("AMD Radeon RX 9070 XT", "gfx1201", 32, 16, "amd-radeon-rx-9070-xt", "fp8"),
        ("Radeon RX 7900 XTX", "gfx1100", 48, 24, "rx7900xtx", "fp16"),
    ],
)
def test_another_amd_part_has_its_architectures_formats(
    name, architecture, units, gib, device, last_format
):
    gpu = Gpu(name, "rocm", gib * GIB, True, architecture=architecture, compute_units=units)
    assert (gpu.device, gpu.formats[-1]) == (device, last_format)


@pytest.mark.parametrize(
    ("capability", "formats"),
    [
        ((6, 1), "fp32"),
        ((7, 5), "fp32 fp16"),
        ((8, 7), "fp32 bf16 fp16"),
        ((8, 9), "fp32 bf16 fp16 fp8"),
        ((10, 3), "fp32 bf16 fp16 fp8 mxfp8 mxfp4 nvfp4"),
        ((11, 0), "fp32 bf16 fp16 fp8 mxfp8 nvfp4"),
        ((12, 1), "fp32 bf16 fp16 fp8 mxfp8 nvfp4"),
    ],
)
def test_formats_follow_the_compute_capability(capability, formats):
    assert Gpu("", "cuda", GIB, capability >= (8, 0), capability).formats == formats.split()


def test_a_catalogue_gpu_is_offered_only_what_this_build_of_torch_has(monkeypatch):
    def local(gpu):
        monkeypatch.setattr(host, "gpus", lambda: (gpu,))
        return cluster_of("cluster=local")

    on_cuda_12_6 = Gpu(H100["name"], "cuda", 79 * GIB, True, (9, 0), toolkit=(12, 6))
    assert not local(on_cuda_12_6).blockwise_fp8
    assert local(Gpu(H100["name"], "cuda", 79 * GIB, True, (9, 0), toolkit=(13, 0))).blockwise_fp8
    on_rocm_6_4 = Gpu("", "rocm", 288 * GIB, True, architecture="gfx950", toolkit=(6, 4))
    assert "mxfp8" not in local(on_rocm_6_4).formats
    partition = Gpu(f"{H100['name']} MIG 1g.10gb", "cuda", 10 * GIB, True, (9, 0))
    assert local(partition).bf16_tflops is None


def test_a_sweep_that_stored_the_gpus_own_name_still_finds_it(here, monkeypatch):
    monkeypatch.setattr(
        host, "gpus", lambda: (Gpu(MI300X["name"], "rocm", 192 * GIB, True, architecture="gfx942"),)
    )
    (here / "old.yaml").write_text(
        "device: amd-radeon-graphics\nplatform: rocm\ndevices: 1\nmemory: 192GiB\n"
        "formats: [fp32, bf16]\nbf16_tflops: null\nmemory_gb_per_s: null\n"
    )
    assert worker_group_limit(load_request(["cluster=old.yaml"])) == 1


def test_a_cgroup_v1_quota_limits_the_cores(tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 64)
    for quota_us, cores in [(650_000, 6), (50_000, 1), (-1, 64)]:
        (tmp_path / "cpu/cpu.cfs_quota_us").write_text(f"{quota_us}\n")
        assert host.cpu_cores() == cores
