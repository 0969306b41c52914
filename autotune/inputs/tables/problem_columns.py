"""Write a problem as the columns of a run table."""

import json
from typing import Any

from autotune.inputs.tables.columns import (
    CLUSTER_COLUMNS,
    LINK_COLUMNS,
    MODEL_COLUMNS,
    TASK_COLUMNS,
)
from autotune.schema.cluster import POOL_LINK_FIELDS, Cluster
from autotune.schema.problem import Problem
from autotune.schema.units import GIB


def problem_columns(problem: Problem) -> dict[str, Any]:
    """Return the value of each column that describes the problem. An empty one is None."""
    model = problem.model
    job = problem.job
    return {
        "framework": problem.framework.name,
        "model": model.name,
        **{column: getattr(model, column) for column in MODEL_COLUMNS},
        "seq_len": job.seq_len,
        "global_batch": job.global_batch,
        "adapter": job.adapter,
        "lora_rank": job.lora_rank if job.adapter != "none" else None,
        "lora_targets": "+".join(job.lora_targets),
        "mean_length": round(job.lengths.mean, 2) if job.lengths else None,
        "max_length": job.lengths.max if job.lengths else None,
        "packing": job.packing,
        "group_by_length": job.group_by_length,
        "kbit_upcast": job.kbit_upcast,
        "fp32_frozen_weights": job.fp32_frozen_weights or None,
        "tf32": job.tf32,
        **{column: getattr(job, column) for column in TASK_COLUMNS},
        "expert_imbalance": problem.routing_json.get("expert_imbalance"),
        **_cluster_columns(problem.cluster),
    }


def _cluster_columns(cluster: Cluster) -> dict[str, Any]:
    """Return the cluster's columns. A mixed one leaves those that differ by pool to `pools`."""
    if not cluster.pools:
        return _columns_of_one_kind(cluster)
    pools = {pool.name: _columns_of_one_kind(pool) for pool in cluster.pools}
    return {
        **dict.fromkeys(CLUSTER_COLUMNS),
        "device": cluster.device,
        "devices": cluster.devices,
        "pools": json.dumps(pools),
        **{column: getattr(cluster, column) for column in POOL_LINK_FIELDS},
    }


def _columns_of_one_kind(cluster: Cluster) -> dict[str, Any]:
    return {
        "device": cluster.device,
        "devices": cluster.devices,
        "devices_per_node": cluster.devices_on_a_node,
        "device_memory_gib": cluster.memory_bytes / GIB,
        "nic_gbps_per_node": cluster.nic_gbps_per_node,
        **{column: getattr(cluster, column) for column in LINK_COLUMNS},
        "host_memory_gib": cluster.host_memory_bytes / GIB if cluster.host_memory_bytes else None,
    }
