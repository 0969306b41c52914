"""scripts/check_gpu.py is rehearsed on the CPU from a bare interpreter, and sized for many GPUs."""

import csv
import re
import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from autotune.inputs.config.request import load_request
from autotune.inputs.machine.gpus import Gpu
from autotune.planning.history import read_past
from autotune.planning.predict_table import predict_table
from autotune.schema.units import GIB
from gpu_check import cases, hardware, output, sizing
from gpu_check.check import what_is_unexpected
from gpu_check.records import Result

SCRIPT = Path(__file__).parents[1] / "scripts" / "check_gpu.py"
ABSENT = (
    "autotune",
    "ray",
    "hydra",
    "omegaconf",
    "pydantic",
    "optuna",
    "mlflow",
    "rich",
    "torchao",
    "transformers",
)
GPUS = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", "cuda", 79 * GIB, True, (9, 0)),
    "b200": Gpu("NVIDIA B200", "cuda", 178 * GIB, True, (10, 0)),
    "mi300x": Gpu("AMD Radeon Graphics", "rocm", 192 * GIB, True, architecture="gfx942"),
    "rtx4060": Gpu("NVIDIA GeForce RTX 4060", "cuda", 8 * GIB, True, (8, 9)),
    "nvidia-t1000": Gpu("NVIDIA T1000", "cuda", 4 * GIB, False, (7, 5)),
    "rx7900xtx": Gpu("AMD Radeon RX 7900 XTX", "rocm", 24 * GIB, True, architecture="gfx1100"),
}


@pytest.fixture
def cases_of(monkeypatch):
    """Return a function from a GPU to its cases, on a host with 32 GiB and every package."""
    monkeypatch.setattr(hardware, "host_memory_bytes", lambda: 32 * GIB)
    monkeypatch.setattr(cases, "find_spec", lambda package: package)

    def cases_by_name(device):
        cluster = hardware.gpu_cluster(GPUS[device])
        return {case.name: case for case in cases.all_cases(cluster)}

    return cases_by_name


def bare_python(folder, packages):
    """Return an interpreter that has these packages, what they require, and nothing else."""
    venv.create(folder, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    wanted = list(packages)
    for name in wanted:
        package = distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / top).exists():
                (site_packages / top).symlink_to(package.locate_file(top))
        for required in map(Requirement, package.requires or ()):
            applies = not required.marker or required.marker.evaluate({"extra": ""})
            if applies and required.name not in wanted:
                wanted.append(required.name)
    return folder / "bin" / "python"


def assert_read_with_the_same_predictions(table, config_dir=None):
    with table.open() as file:
        rows = list(csv.DictReader(file))
    predicted = predict_table(table, config_dir)
    read, predictions = predicted.table, predicted.rows
    assert read.notes == ()
    rows_by_case = {}
    for row, predicted in zip(rows, predictions, strict=True):
        speed = float(row["predicted_tokens_per_s_per_device"])
        assert speed == pytest.approx(predicted.tokens_per_s_per_device)
        assert float(row["predicted_reserved_gib"]) * GIB == pytest.approx(predicted.reserved_bytes)
        rows_by_case[row["notes"]] = predicted.row
    return rows_by_case


@pytest.mark.heavy
def test_a_rehearsal_from_a_bare_checkout_outlives_a_hang_and_a_death(here, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    python = bare_python(tmp_path / "bare", ["torch", "numpy", "scipy", "psutil", "PyYAML"])
    finding = f"from importlib.util import find_spec; print(*filter(find_spec, {ABSENT}))"
    assert subprocess.check_output([python, "-c", finding], text=True).strip() == ""

    command = [python, SCRIPT, "--cpu", "--minutes", "30", "--timeout-s", "600"]
    done = subprocess.run(
        [*command, "--out", "all", "--hang", "low-memory", "--kill", "offload-optimizer"],
        capture_output=True,
        text=True,
    )
    log = (here / "all" / "check.log").read_text()
    assert done.returncode == 1, done.stderr
    assert "Unexpected: low-memory, offload-optimizer." in done.stdout, log
    assert re.search(r"^calibration +ok", done.stdout, re.MULTILINE)
    assert re.search(
        r"^transformers +skipped +transformers is not installed", done.stdout, re.MULTILINE
    )
    assert "Not reached" not in done.stdout
    assert "in run_case" in log  # the stack of the one that hung
    process_of = dict(re.findall(r"^== (\S+):.* in process (\d+)$", log, re.MULTILINE))
    assert process_of["oom"] == process_of["after-oom"]
    assert len(set(process_of.values())) == 3
    assert not any(psutil.pid_exists(int(pid)) for pid in process_of.values())

    rows = assert_read_with_the_same_predictions(here / "all" / "runs.csv")
    statuses = {name: row.status for name, row in rows.items() if row.status != "ok"}
    assert statuses == {"oom": "oom", "low-memory": "timeout", "offload-optimizer": "failed"}
    timed = {name for name, row in rows.items() if row.timed and row.reserved_bytes}
    assert timed == {"plain", "after-oom", "offload-all", "experts", "windows", "qlora"}
    # Neither proxy is taken for a measurement.
    assert rows["slice"].fitted is rows["trace"].fitted is None
    past = read_past(rows["plain"].problem, ["all"], print)
    assert sum(len(runs.observations) for runs in past) == len(timed) + 1  # and the OOM

    done = subprocess.run([*command, "--out", "one", "--only", "plain"], capture_output=True)
    assert done.returncode == 0


def test_a_missing_package_is_named(tmp_path):
    python = bare_python(tmp_path / "bare", ["psutil"])
    done = subprocess.run([python, SCRIPT], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.partition("Run: ")[2] == "pip install torch numpy scipy PyYAML\n"


@pytest.mark.parametrize("device", GPUS)
def test_the_cases_suit_the_gpu_and_their_table_is_read(cases_of, here, device):
    by_name = cases_of(device)
    baseline = by_name["plain"].run
    cluster = baseline.problem.cluster
    assert cluster.device == device
    assert baseline.problem.model.layers >= 10
    memory_share = sizing.prediction_of(baseline).peak_bytes / cluster.memory_bytes
    assert 0.2 < memory_share <= sizing.MOST_MEMORY_SHARE
    assert sizing.prediction_of(by_name["oom"].run).fit_probability < 0.01
    assert all(
        "kernels" in case.skipped_because for case in by_name.values() if case.skipped_because
    )
    assert bool(by_name["fp8-compile"].skipped_because) == ("fp8" not in GPUS[device].formats)

    result = Result(status="ok", step_time_s=1.0, peak_bytes=GIB)
    output.write_run_table(
        here, [(case, result) for case in by_name.values() if not case.skipped_because]
    )
    if hardware.is_in_catalogue(device):
        assert_read_with_the_same_predictions(here / output.RUN_TABLE)
        return
    output.write_cluster_file(here, cluster, {})
    assert_read_with_the_same_predictions(here / output.RUN_TABLE, here / output.CONFIG_DIR)
    output.write_cluster_file(here, cluster, {"bf16_tflops": 40.0, "memory_gb_per_s": 300.0})
    words = [f"cluster={device}", "model=tiny"]
    read = load_request(words, config_dir=here / output.CONFIG_DIR).problem.cluster
    assert read.memory_bytes == cluster.memory_bytes
    assert read.formats == cluster.formats
    assert read.bf16_tflops == 40


def test_a_repeat_must_match_and_an_oom_must_happen(cases_of):
    by_name = cases_of("rtx4060")
    first = Result(status="ok", loss=5.0, peak_bytes=100)

    def surprise(name, **result):
        return what_is_unexpected(by_name[name], Result(**result), {"plain": first})

    assert surprise("after-oom", status="ok", loss=5.01, peak_bytes=101) is None
    assert "peak differs by +20.0%" in surprise("after-oom", status="ok", loss=5.0, peak_bytes=120)
    assert "loss differs" in surprise("after-oom", status="ok", loss=6.0, peak_bytes=100)
    assert "ok, and not oom" in surprise("oom", status="ok")
