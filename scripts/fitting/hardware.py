"""Fit each device's efficiencies and latencies to tables of measured kernels and collectives."""

import csv
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from autotune.inputs.config.clusters import build_cluster
from autotune.inputs.config.presets import find_presets
from autotune.priors.columns import Column
from autotune.priors.kernels import alignment, flash_forward_s, gemm_s
from autotune.priors.network import Group
from autotune.priors.rates import Rates, achieved_rates
from autotune.schema.cluster import Cluster

CATALOGUE_NAMES = {"h100-sxm": "h100", "mi250x-gcd": "mi250x", "mi35x": "mi355x"}
SAME_CHIP = {"a100-40gb": "a100-80gb"}  # for the tables that lack it
FEWEST_ROWS = 10
# The tables come from inference, and anything smaller than this is not what training does.
FEWEST_TOKENS = 128
SHORTEST_SEQ_LEN = 1024
FEWEST_QUERIES = 2**15

Records = list[dict[str, str]]


class DeviceFit(NamedTuple):
    """The settings that one table gives one device."""

    table: str
    device: str
    values: dict[str, float]
    median_error: float
    rows: int


def fit_devices(folder: Path) -> list[DeviceFit]:
    """Return the fit of every device in every table. Later tables build on the earlier fits."""
    presets = find_presets()
    link_start = {"link_efficiency": 0.75, "link_latency_us": 20}
    tables = {
        "gemm": (_usable_gemm, _gemm_s, {"gemm_efficiency": 0.7, "gemm_latency_us": 5}),
        "attention": (_usable_attention, _attention_s, {"attention_efficiency": 0.6}),
        "collectives": (_usable_collective, _collective_s, link_start),
    }
    clusters: dict[str, Cluster] = {}
    fits = []
    for table, (usable, predict, start) in tables.items():
        for device, records in _records_by_device(folder / f"{table}.csv", usable).items():
            if device not in presets["cluster"] or len(records) < FEWEST_ROWS:
                continue
            if device not in clusters:
                clusters[device] = build_cluster({"device": device}, presets, here=False)[0]
            cluster = clusters[device]
            if table == "collectives" and cluster.topology == "pcie":
                continue  # such figures describe one server's wiring
            values, error = _fit(cluster, records, predict, start)
            if all(record["source"].startswith("sizing") for record in records):
                del values["gemm_latency_us"]  # these were timed from the host, so it is the host's
            clusters[device] = replace(cluster, **values)
            fits.append(DeviceFit(table, device, values, error, len(records)))
    return fits


def _records_by_device(path: Path, usable: Callable[[dict[str, str]], bool]) -> dict[str, Records]:
    by_device = defaultdict(list)
    with path.open(newline="") as file:
        for record in filter(usable, csv.DictReader(file)):
            by_device[CATALOGUE_NAMES.get(record["device"], record["device"])].append(record)
    for device, twin in SAME_CHIP.items():
        by_device[device] = by_device[device] or by_device[twin]
    return by_device


def _fit(
    cluster: Cluster,
    records: Records,
    predict: Callable[[Rates, dict[str, Column]], Column],
    start: dict[str, float],
) -> tuple[dict[str, float], float]:
    """Return the fitted settings, and their median absolute error."""
    columns = {name: np.array([record[name] for record in records]) for name in records[0]}
    columns |= {
        name: column.astype(float) for name, column in columns.items() if column[0][0].isdigit()
    }

    def at(logs: Column) -> dict[str, float]:
        return dict(zip(start, np.exp(logs).tolist(), strict=True))

    def errors(logs: Column) -> Column:
        predicted_us = predict(achieved_rates(replace(cluster, **at(logs))), columns) * 1e6
        return np.log(predicted_us / columns["time_us"])

    result = least_squares(errors, np.log(list(start.values())), loss="soft_l1", f_scale=0.05)
    return at(result.x), float(np.median(np.abs(np.expm1(result.fun))))


def _usable_gemm(record: dict[str, str]) -> bool:
    return (
        record["dtype"] in ("bf16", "fp16")
        and record["batch"] == "1"  # batched products are those of unfused attention
        and "max" not in record["source"]  # those logs kept the slowest call of many
        and int(record["m"]) >= FEWEST_TOKENS
    )


def _gemm_s(rates: Rates, columns: dict[str, Column]) -> Column:
    m, n, k = columns["m"], columns["n"], columns["k"]
    return gemm_s(
        rates, m, n, k, flops_per_s=rates.bf16_flops_per_s * alignment(rates, n, k), element_bytes=2
    )


def _usable_attention(record: dict[str, str]) -> bool:
    seq_len = int(record["seq_len"])
    return (
        (record["dtype"], record["pass"], record["causal"]) == ("bf16", "fwd", "1")
        and "mla" not in record["source"]
        and seq_len >= SHORTEST_SEQ_LEN
        and int(record["batch"]) * int(record["heads"]) * seq_len >= FEWEST_QUERIES
    )


def _attention_s(rates: Rates, columns: dict[str, Column]) -> Column:
    seq_len = columns["seq_len"]
    queries = columns["batch"] * columns["heads"] * seq_len
    time_s = np.zeros(len(seq_len))
    for head_dim in map(int, np.unique(columns["head_dim"])):
        at_this_size_s = flash_forward_s(
            rates,
            queries=queries,
            keys=seq_len / 2,
            span=seq_len,
            qk_dim=head_dim,
            v_dim=head_dim,
            flops_per_s=rates.bf16_flops_per_s,
        )
        time_s = np.where(columns["head_dim"] == head_dim, at_this_size_s, time_s)
    return time_s


def _usable_collective(record: dict[str, str]) -> bool:
    return record["nodes"] == "1" and record["op"] != "send_recv" and int(record["bytes"]) >= 2**20


def _collective_s(rates: Rates, columns: dict[str, Column]) -> Column:
    group, size_bytes, op = Group(rates, columns["ranks"]), columns["bytes"], columns["op"]
    times_s = [group.all_reduce_s(size_bytes), group.all_to_all_s(size_bytes)]
    return np.select([op == "all_reduce", op == "all_to_all"], times_s, group.ring_s(size_bytes))
