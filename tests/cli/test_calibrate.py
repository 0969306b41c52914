"""`autotune calibrate`, and the cache of this machine's rates."""

import json

import pytest
import yaml

from autotune.inputs.config.request import load_request
from autotune.inputs.machine.rate_cache import rates_path
from support.commands import in_process

LOCAL = ["model=tiny", "cluster=local"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.heavy
def test_calibrate_writes_a_cluster_that_commands_take_and_renews_the_cache(here, cache, fake_ray):
    result = json.loads(in_process("calibrate", "out=ours.yaml", "--json").stdout)
    works = {entry["work"].partition(",")[0] for entry in result["measurements"]}
    assert works >= {
        "matmul",
        "attention",
        "memory",
        "host transfer",
        "disk",
        "all_reduce",
        "all_to_all",
    }
    for entry in result["measurements"]:
        assert entry["measured"] > 0
        assert entry["catalogue"] > 0
    assert result["settings"].items() <= yaml.safe_load((here / "ours.yaml").read_text()).items()

    for words in (["model=tiny", "cluster=ours.yaml"], LOCAL):
        assert result["settings"].items() <= vars(load_request(words).problem.cluster).items()
    plan = json.loads(in_process("plan", "model=tiny", "cluster=ours.yaml", "--json").stdout)
    assert plan["ranked"]


@pytest.mark.heavy
def test_links_between_nodes_are_measured_separately_and_replace_a_slowdown(here, fake_ray):
    cluster = "cluster=cpu cluster.devices=4 cluster.devices_per_node=2 cluster.nic_slowdown=4"
    done = in_process("calibrate", *cluster.split(), "--quick")
    for phrase in ("2 ranks inside a node", "4 ranks between nodes", "catalogue"):
        assert phrase in done.stdout
    written = yaml.safe_load((here / "cpu-x4.yaml").read_text())
    assert written["nic_gbps_per_node"] > 0
    assert written["nic_slowdown"] == 1
    assert "take the place of cluster.nic_slowdown" in done.stderr


@pytest.mark.heavy
def test_the_first_sweep_of_this_machine_calibrates_it(here, cache, fake_ray):
    words = [
        "sweep",
        *LOCAL,
        "job.seq_len=32",
        "recipe.precision=fp32",
        "search.trials=1",
        "search.repeats=0",
    ]
    assert "Timing this machine" in in_process(*words, "out=first").stderr
    assert yaml.safe_load((here / "first/config.yaml").read_text())["cluster"]["gemm_efficiency"]
    assert "Timing this machine" not in in_process(*words, "out=second").stderr


def test_a_file_of_the_users_is_not_overwritten(here):
    (here / "ours.yaml").write_text("device: h100\n")
    assert "would be overwritten" in in_process("calibrate", "out=ours.yaml", status=2).stderr
    assert (here / "ours.yaml").read_text() == "device: h100\n"


@pytest.mark.parametrize(
    "content", ["", "[1]", '{"gemm_efficiency": -1}', '{"devices": 7}', '{"new_us": 1}', "\0"]
)
def test_a_damaged_cache_counts_as_none(cache, content):
    before = load_request(LOCAL)
    cache.mkdir()
    rates_path(before.problem.cluster).write_text(content)
    assert load_request(LOCAL) == before
    assert before.awaits_calibration


def test_a_stated_rate_turns_the_cache_off(cache):
    cache.mkdir()
    rates_path(load_request(LOCAL).problem.cluster).write_text('{"gemm_latency_us": 7}')
    assert load_request(LOCAL).problem.cluster.gemm_latency_us == 7
    own = load_request([*LOCAL, "cluster.gemm_efficiency=0.5"])
    assert own.problem.cluster.gemm_latency_us != 7
    assert not own.awaits_calibration
