"""A mixed cluster is written as parts in `cluster=`, or as `pools:` in a file."""

import pytest
import yaml

from autotune.inputs.config.request import load_request, load_requests
from autotune.inputs.config.saved_config import to_config
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Recipe
from autotune.schema.run import Run

MIXED = "cluster=32xh100+64xa100-80gb"
SITE = """\
pool_link_gbps_per_node: 400
pool_link_fabric: roce
fabric: infiniband
pools:
  fast: {device: h100, devices: 16, price_per_device_hour: 4}
  slow:
    device: a100-80gb
    devices: 48
    nic_gbps_per_node: 200
    fabric: roce
    price_per_device_hour: 2
"""


def cluster_of(*words):
    return load_request(words).problem.cluster


@pytest.fixture
def site(tmp_path):
    path = tmp_path / "site.yaml"
    path.write_text(SITE)
    return path


def test_each_part_is_the_cluster_that_it_would_be_alone():
    cluster = cluster_of(MIXED)
    alone = cluster_of("cluster=a100-80gb", "cluster.devices=64", "cluster.name=a100-80gb")

    assert cluster.pool("a100-80gb") == alone
    assert (cluster.devices, cluster.nodes) == (96, 12)
    assert cluster.label == "32 x h100 + 64 x a100-80gb"
    assert "fp8" not in cluster.formats


def test_one_counted_part_is_a_cluster_of_one_kind():
    assert cluster_of("cluster=32xH100") == cluster_of("cluster=h100", "cluster.devices=32")


def test_parts_may_be_instances_files_and_namesakes(tmp_path):
    (tmp_path / "old.yaml").write_text("device: v100\nnic_gbps_per_node: 25\n")

    request = load_request([f"cluster=2xp5.48xlarge+8xh100+8xh100+16x{tmp_path}/old.yaml"])

    cluster = request.problem.cluster
    sizes = {pool.name: pool.devices for pool in cluster.pools}
    assert sizes == {"p5.48xlarge": 16, "h100-1": 8, "h100-2": 8, "old": 16}
    assert cluster.pool_link == (25, "tcp")
    assert any("v100 lacks bf16, so the default is fp16" in note for note in request.notes)


def test_a_file_states_each_pool_and_the_link_between_them(site):
    request = load_request([f"cluster={site}"])

    cluster = request.problem.cluster
    assert [pool.fabric for pool in cluster.pools] == ["infiniband", "roce"]
    assert cluster.pool("slow").nic_gbps_per_node == 200
    assert cluster.across_pools("fast").nic_gbps_per_node == 400
    assert cluster.price_per_device_hour * cluster.devices == 16 * 4 + 48 * 2
    assert not any("assumed" in note for note in request.notes)


def test_the_default_link_is_said_to_be_assumed():
    assert any("assumed to carry 100 Gb/s" in note for note in load_request([MIXED]).notes)


def test_one_pools_key_outranks_that_of_all_which_outranks_the_file(site):
    cluster = cluster_of(f"cluster={site}", "cluster.pools.fast.fabric=tcp", "cluster.fabric=efa")

    assert [pool.fabric for pool in cluster.pools] == ["tcp", "efa"]


def test_only_pool_gives_that_pool_alone(site):
    whole = cluster_of(f"cluster={site}")

    assert cluster_of(f"cluster={site}", "cluster.only_pool=slow") == whole.pool("slow")


def test_a_slowdown_of_the_whole_slows_each_pool():
    cluster = cluster_of(MIXED, "cluster.nic_slowdown=2", "cluster.pools.h100.nic_slowdown=3")

    assert [cluster.pool(name).nic_slowdown for name in cluster.pool_names] == [6, 2]


def test_a_saved_config_and_a_run_file_give_the_cluster_back(site, tmp_path):
    request = load_request([f"cluster={site}", "cluster.step_slowdown=1.5"])
    saved = tmp_path / "config.yaml"
    saved.write_text(yaml.safe_dump(to_config(request), sort_keys=False))
    run = Run(problem=request.problem, recipe=Recipe(), steps=3, warmup_steps=2, text="")

    assert cluster_of(str(saved)) == request.problem.cluster
    assert Run.from_json(run.to_json()).problem.cluster == request.problem.cluster


def test_a_cluster_of_one_kind_stores_no_key_about_pools():
    section = to_config(load_request(["cluster=h100"]))["cluster"]

    assert not [key for key in section if "pool" in key]


def test_a_plan_may_compare_a_mixed_cluster_with_others():
    requests = load_requests(["cluster=32xh100,32xh100+64xa100-80gb"])

    assert [request.problem.cluster.devices for request in requests] == [32, 96]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cluster=32xh100+64xa100-81gb", "a100-81gb is not a preset"),
        ("cluster=32xh100+", "has an empty part"),
        ("cluster=0xh100+8xa100-80gb", "0xh100 must count at least 1"),
        ("cluster=12xh100+8xa100-80gb", "cluster.pools.h100.devices=12 must fill whole nodes"),
        ("cluster=8xh100+8xmi300x", r"h100 \(cuda\) and mi300x \(rocm\) cannot train one job"),
        ("cluster=8xh100+local", "cannot be a pool's"),
        (f"{MIXED} cluster.devices=64", "cannot be set on a mixed cluster"),
        (f"{MIXED} cluster.pools.h10.devices=8", "no pool called h10. Did you mean h100"),
        (f"{MIXED} cluster.pools.h100.fabrik=efa", "Did you mean cluster.pools.h100.fabric"),
        (f"{MIXED} cluster.pools.h100=8", "must name a pool and one of its keys"),
        (f"{MIXED} cluster.pools=3", "must give each pool's keys"),
        (f"{MIXED} cluster.pool_link_gbps_per_node=0", "must be greater than 0"),
        (f"{MIXED} cluster.pool_link_gbps_per_node=1e11", "Give it in Gb/s"),
        (f"{MIXED} cluster.only_pool=v100", "no pool called v100"),
        ("cluster=h100 cluster.pools.h100.devices=8", "needs a mixed cluster"),
    ],
)
def test_bad_input_is_refused_with_the_reason(words, message):
    with pytest.raises(BadInput, match=message):
        load_request(words.split())


def test_an_error_in_a_pool_names_its_line(site):
    site.write_text(SITE.replace("devices: 48", "devices: 0"))

    with pytest.raises(BadInput, match=r"line 8: cluster\.pools\.slow\.devices=0 must be greater"):
        load_request([f"cluster={site}"])
