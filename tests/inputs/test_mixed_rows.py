"""A run table's row may state each stage's layers, recompute and devices."""

import pytest

from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.problem_columns import problem_columns
from autotune.inputs.tables.run_table import read_run_table
from autotune.schema.errors import BadInput
from support.requests import problem_of
from support.tables import as_csv

ROW = {
    "framework": "megatron",
    "layers": 24,
    "hidden": 1024,
    "heads": 16,
    "ffn_hidden": 4096,
    "vocab": 50272,
    "seq_len": 2048,
    "global_batch": 96,
    "precision": "fp16",
    "tp": 8,
    "pp": 2,
    "device": "a100-80gb+v100",
    "devices": 32,
    "devices_per_node": 8,
    "stage_devices": "v100/a100-80gb",
    "stage_layers": "8/16",
}


def read(folder, cells, like=None):
    (folder / "runs.csv").write_text(as_csv(cells))
    _, [row] = read_run_table(folder / "runs.csv", find_presets(), like=like)
    return row


def test_the_stages_devices_give_the_pools_and_their_sizes(tmp_path):
    cells = {"stage_devices": "V100+A100-SXM4-80GB/V100", "nic_gbps_per_node": 200}
    stages = {"recompute": "full", "stage_recompute": "4/0"}

    row = read(tmp_path, ROW | cells | stages)

    cluster = row.problem.cluster
    assert cluster.label == "8 x a100-80gb + 24 x v100"
    assert row.problem.stage_pools(row.recipe) == (("v100", "a100-80gb"), ("v100", "v100"))
    assert row.problem.recomputed(row.recipe) == (range(4), range(8, 8))
    assert cluster.pool_link[0] == cluster.pool("v100").nic_gbps_per_node == 200


def test_stages_on_one_kind_of_device_make_a_cluster_of_one_kind(tmp_path):
    row = read(tmp_path, ROW | {"device": "v100", "stage_devices": "v100/v100"})

    assert (row.problem.cluster.label, row.recipe.stage_devices) == ("32 x v100", None)


@pytest.mark.parametrize("knows_the_problem", [False, True])
def test_a_sweeps_row_gives_back_its_pools_and_their_link(tmp_path, knows_the_problem):
    pools = "{Near:{device:h100,devices:8},far:{device:h100,devices:8,nic_gbps_per_node:400}}"
    problem = problem_of(
        f"model=llama3-8b cluster=h100+h100 cluster.pools={pools} "
        "cluster.pool_link_gbps_per_node=25"
    )
    cells = problem_columns(problem) | {"pp": 2, "stage_devices": "far/Near"}

    row = read(tmp_path, cells, like=problem if knows_the_problem else None)

    assert row.problem.cluster == problem.cluster
    assert row.recipe.stage_devices == "far/Near"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"stage_devices": ""}, "is mixed, so stage_devices must be set"),
        ({"stage_devices": "v100/h100"}, "must name the kinds of device=a100-80gb+v100"),
        ({"device": "", "stage_devices": "v100/h101"}, "device=h101 is not in the catalogue"),
        ({"stage_devices": "v100/v100/a100-80gb"}, "must share out devices=32 equally"),
        ({"stage_devices": "v100/v100/v100/a100-80gb"}, "an entry for each of the pp=2 stages"),
        ({"stage_layers": "8/8"}, "must add up to model.layers=24"),
        ({"stage_layers": "13-Nov"}, "must have a count of layers for each stage"),
        ({"stage_recompute": "9/0", "recompute": "full"}, "recomputes 9 layers, and has only 8"),
        ({"precision": "bf16"}, "v100 does not run precision=bf16"),
        ({"pools": "[1]"}, "pools must be JSON"),
    ],
)
def test_a_row_that_does_not_add_up_is_refused_with_the_reason(tmp_path, cells, message):
    row = read(tmp_path, ROW | cells)

    assert isinstance(row, BadInput)
    assert message in str(row)
