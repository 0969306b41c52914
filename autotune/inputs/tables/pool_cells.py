"""Find the pools of a run table's row that ran on a mixed cluster.

A sweep describes them in the column `pools`. Another table names devices in `stage_devices`.
"""

import json
from collections import Counter
from collections.abc import Mapping

from autotune.inputs.tables.columns import CLUSTER_COLUMNS, EMPTY_CELLS
from autotune.schema.errors import BadInput
from autotune.schema.stages import stage_pool_names

PoolCells = dict[str, dict[str, str]]
"""Each pool's own cells, by its name and then by column."""


def described_pools(text: str) -> PoolCells:
    """Return the pools in a cell of the column `pools`, or raise BadInput."""
    try:
        pools = json.loads(text)
    except (ValueError, RecursionError):
        pools = None
    if not isinstance(pools, dict) or not all(map(_has_only_columns, pools.values())):
        raise BadInput(
            "pools must be JSON that gives each pool's cluster columns under its name, such as "
            '{"fast": {"device": "h100", "devices": 8}, "slow": {"device": "v100", "devices": 8}}.'
        )
    return {name: _as_cells(columns) for name, columns in pools.items()}


def placed_pools(stage_devices: str, devices: int) -> PoolCells:
    """Return a pool for each kind of device that the stages name, with its share of all."""
    stages = stage_pool_names(stage_devices)
    counts: Counter[str] = Counter()
    for names in stages:
        if devices % (len(stages) * len(names)):
            raise BadInput(
                f"stage_devices={stage_devices} must share out devices={devices} equally among "
                "its stages, and among the parts of each."
            )
        for name in names:
            counts[name] += devices // (len(stages) * len(names))
    return {name: {"device": name, "devices": str(counts[name])} for name in sorted(counts)}


def _has_only_columns(pool: object) -> bool:
    return isinstance(pool, dict) and pool.keys() <= {*CLUSTER_COLUMNS}


def _as_cells(columns: Mapping[str, object]) -> dict[str, str]:
    cells = {column: str(value).lower() for column, value in columns.items() if value is not None}
    return {column: text for column, text in cells.items() if text not in EMPTY_CELLS}
