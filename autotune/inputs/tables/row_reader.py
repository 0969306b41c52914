"""Turn the cells of one row of a run table into a `RunRow`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from autotune.frameworks.legality import completed
from autotune.inputs.config.axes import recipe_value
from autotune.inputs.config.cluster_names import cluster_called, cluster_suggestion
from autotune.inputs.config.clusters import build_cluster
from autotune.inputs.config.frameworks import named_framework, profile_name
from autotune.inputs.config.jobs import parse_lora_targets
from autotune.inputs.config.lengths import build_lengths
from autotune.inputs.config.models import build_model
from autotune.inputs.config.presets import Presets
from autotune.inputs.config.spelling import squashed
from autotune.inputs.config.typed import build, convert, convert_fields, require_keys
from autotune.inputs.files import read_mapping
from autotune.inputs.tables.column_names import is_misspelling
from autotune.inputs.tables.columns import (
    CLUSTER_COLUMNS,
    JOB_COLUMNS,
    MODEL_COLUMNS,
    POOL_COLUMNS,
    RESULT_WORDS,
    SETTINGS_BY_GIB_COLUMN,
)
from autotune.inputs.tables.pool_cells import PoolCells, described_pools, placed_pools
from autotune.inputs.tables.run_row import Cells, MemoryStage, RunRow
from autotune.rules.arithmetic import check_arithmetic
from autotune.rules.jobs import check_targets, check_task
from autotune.schema.cluster import POOL_LINK_FIELDS, Cluster
from autotune.schema.errors import BadInput
from autotune.schema.framework import Framework
from autotune.schema.job import Job
from autotune.schema.layer_pattern import MAMBA
from autotune.schema.model import Model
from autotune.schema.plugin import Plugin
from autotune.schema.pools import join_pools
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, RECIPE_FIELDS, Recipe
from autotune.schema.stages import stage_pool_names, stages_text
from autotune.schema.units import GIB

MAX_WORDS_IN_A_NOTE = 5
STAGES_BY_MEMORY_RANK: dict[str, MemoryStage] = {"0": "first", "last": "last"}
OPTIONAL_WIDTHS = ("kv_lora_rank", "q_lora_rank", "v_head_dim", "index_topk", "moe_latent")


class RowReader:
    """Reads the rows of one table, and collects the words in them that it does not know.

    A row that names the device or the framework of the problem `like` takes that problem's, with
    any figures that the user has changed. A row never loads a plug-in: its technique must be one
    of that problem's, or of those that are `stored` beside the table.
    """

    def __init__(
        self, presets: Presets, like: Problem | None, stored: tuple[Plugin, ...] = ()
    ) -> None:
        self._presets = presets
        self._like = like
        self._stored = stored
        # Rows repeat their cluster and framework, so each is built once.
        self._cluster = cache(self._build_cluster)
        self._framework = cache(self._build_framework)
        self._unknown_words_by_column: dict[str, set[str]] = defaultdict(set)

    def read(self, stated: dict[str, str]) -> RunRow:
        """Return the run with these cells, given by column, or raise BadInput."""
        for column, words in RESULT_WORDS.items():
            if column in stated and stated[column] not in words:
                self._unknown_words_by_column[column].add(stated[column])

        if "stage_devices" in stated and "pools" not in stated:
            stated = stated | {"stage_devices": self._with_catalogue_names(stated["stage_devices"])}
        recipe_fields = {
            field: _recipe_value(field, text) for field, text in _cells(stated, RECIPE_FIELDS)
        }
        dp = _positive_number(stated, "dp")
        if dp and "devices" not in stated:
            sizes = [int(recipe_fields.get(field) or 1) for field in ("tp", "cp", "pp")]
            stated = stated | {"devices": f"{dp * math.prod(sizes):.0f}"}

        problem = self._problem(stated)
        if not problem.cluster.pools:
            recipe_fields.pop("stage_devices", None)  # all its stages name the one device
        recipe_fields.setdefault("precision", problem.cluster.default_precision)
        if recipe_fields.get("pp_schedule") == "interleaved":
            recipe_fields.setdefault("vpp", 2)
        recipe = completed(problem, recipe_fields)
        check_task(problem)
        check_targets(problem)
        check_arithmetic(problem, recipe, dp)
        return _with_results(problem, recipe, stated)

    def notes(self) -> Iterator[str]:
        """Yield a note on what was made of the unknown words in the rows so far."""
        for column, words in self._unknown_words_by_column.items():
            setting = f"{column}={','.join(sorted(words)[:MAX_WORDS_IN_A_NOTE])}"
            if column == "framework":
                yield (
                    f"{setting} has no profile, and is estimated as generic. "
                    f"The profiles are: {', '.join(self._presets['framework'])}."
                )
            elif column == "memory_rank":
                yield f"{setting} is not 0, last or max, and is taken as max."
            else:
                yield (
                    f"{setting} is unknown, so those runs' figures are not used. "
                    f"Choose from: {', '.join(RESULT_WORDS[column])}."
                )

    def _problem(self, stated: dict[str, str]) -> Problem:
        job = _job(_cells(stated, JOB_COLUMNS))
        emulate = convert("emulated", _without_zero_decimal(stated.get("emulated", "false")), bool)
        return Problem(
            model=_model(_cells(stated, MODEL_COLUMNS), job.seq_len),
            job=job,
            cluster=self._cluster(
                _cells(stated, (*CLUSTER_COLUMNS, *POOL_COLUMNS, "stage_devices"))
            ),
            framework=self._framework(stated.get("framework", "generic")),
            emulate=emulate,
            plugins=self._plugins(stated.get("technique")),
        )

    def _plugins(self, technique: str | None) -> tuple[Plugin, ...]:
        if technique is None:
            return self._stored
        plugins = self._like.plugins if self._like else self._stored
        if technique not in (plugin.name for plugin in plugins):
            raise BadInput(
                f"technique={technique} is a plug-in, and a table never runs one. Such a row is "
                "read in its own sweep's folder, or as history beside that recipe.technique."
            )
        return plugins

    def _device_called(self, written: str) -> str:
        return cluster_called(written, self._presets) or written

    def _with_catalogue_names(self, stage_devices: str) -> str:
        stages = stage_pool_names(_recipe_value("stage_devices", stage_devices))
        return stages_text("+".join(map(self._device_called, names)) for names in stages)

    def _build_cluster(self, cells: Cells) -> Cluster:
        stated = dict(cells)
        shared = dict(_cells(stated, CLUSTER_COLUMNS))
        pools = self._pool_cells(stated)
        if len(pools) < 2:
            return self._of_one_kind(next(iter(pools.values()), {}) | shared)

        link = dict(_cells(stated, POOL_LINK_FIELDS))
        if "pools" not in stated:  # A table that states one network means it for all the nodes.
            for column, key in zip(("nic_gbps_per_node", "fabric"), POOL_LINK_FIELDS, strict=True):
                if column in stated:
                    link.setdefault(key, stated[column])
        cluster = join_pools(
            [
                replace(self._of_one_kind(shared | own, pool=name), name=name)
                for name, own in pools.items()
            ],
            **convert_fields(Cluster, "cluster", link),
        )
        stated_devices = _positive_number(stated, "devices") or cluster.devices
        if stated_devices != cluster.devices:
            raise BadInput(f"devices={stated['devices']} is not the sum of {cluster.label}.")
        return cluster

    def _pool_cells(self, stated: dict[str, str]) -> PoolCells:
        """Return the cells of each pool that the row names, if it names any."""
        if "pools" in stated:
            return described_pools(stated["pools"])
        device = stated.get("device", "")
        if "stage_devices" not in stated:
            if "+" in device:
                raise BadInput(f"device={device} is mixed, so stage_devices must be set.")
            return {}
        require_keys("cluster", stated, ["devices"])
        devices = convert("devices", _without_zero_decimal(stated["devices"]), int)
        pools = placed_pools(stated["stage_devices"], devices)
        if device and {self._device_called(kind.strip()) for kind in device.split("+")} != {*pools}:
            raise BadInput(
                f"stage_devices={stated['stage_devices']} must name the kinds of device={device}."
            )
        return pools

    def _of_one_kind(self, stated: dict[str, str], pool: str | None = None) -> Cluster:
        require_keys("cluster", stated, ["device", "devices"])
        device = self._device_called(stated["device"])
        if self._like:
            own = self._like.cluster
            # Of several pools with this device, the one of the same name comes first.
            for like in sorted(own.kinds, key=lambda like: like.name != pool):
                if squashed(device) == squashed(like.device):
                    return _resized(like, stated)

        catalogue = [name for name in self._presets["cluster"] if name != "local"]
        if device not in catalogue:
            suggestion = cluster_suggestion(device, self._presets)
            raise BadInput(f"device={device} is not in the catalogue. {suggestion}")
        section = _other_settings(stated) | {"device": device}
        for setting, size_bytes in _sizes_bytes(stated).items():
            section[setting] = f"{size_bytes}B"
        cluster, _ = build_cluster(section, self._presets, here=False)
        return cluster

    def _build_framework(self, written: str) -> Framework:
        name = profile_name(written, self._presets) or written
        # A sweep writes its framework's label in its table, and the label need not be a preset's.
        if self._like and name == self._like.framework.name:
            return self._like.framework
        framework = named_framework(name, self._presets)
        if framework is None:
            self._check_not_misspelt(name)
            self._unknown_words_by_column["framework"].add(name)
            framework = named_framework("generic", self._presets)
        assert framework is not None
        return framework

    def _check_not_misspelt(self, name: str) -> None:
        for profile, preset in self._presets["framework"].items():
            for spelling in (profile, *read_mapping(preset.path).get("aliases", ())):
                if is_misspelling(name, str(spelling)):
                    raise BadInput(
                        f"framework={name} has no profile. Did you mean {spelling}? "
                        "For another framework, use generic."
                    )


class _Measurements:
    """Reads a row's figures, and keeps the errors of those that are not valid.

    They do not refuse the row, since a run that did not finish may have a 0 or a word there.
    """

    def __init__(self, stated: dict[str, str]) -> None:
        self._stated = stated
        self.errors: list[str] = []

    def is_measured(self, evidence_column: str) -> bool:
        """Return whether that column says `measured`, as an empty one is taken to."""
        return self._stated.get(evidence_column, "measured") == "measured"

    def speed(self, problem: Problem) -> float | None:
        """Return the tokens a second on each device, as stated or else from the step time."""
        speed = self._figure("tokens_per_s_per_device", "time_evidence")
        if speed:
            return speed
        step_time_s = self._figure("step_time_s", "time_evidence")
        return problem.tokens_per_s_per_device(step_time_s) if step_time_s else None

    def memory_bytes(self, column: str) -> float | None:
        """Return the bytes in a column of GiB."""
        memory_gib = self._figure(column, "memory_evidence")
        return memory_gib * GIB if memory_gib else None

    def _figure(self, column: str, evidence_column: str) -> float | None:
        try:
            figure = _positive_number(self._stated, column)
        except BadInput as error:
            self.errors.append(str(error))
            return None
        return figure if self.is_measured(evidence_column) else None


def _with_results(problem: Problem, recipe: Recipe, stated: dict[str, str]) -> RunRow:
    """Return the run of this problem and recipe, with what the row says that it showed."""
    if "emulated" in stated:
        emulated = problem.emulate
    else:
        emulated = problem.framework.built_in and problem.emulates(recipe)
    measurements = _Measurements(stated)
    return RunRow(
        problem=problem,
        recipe=recipe,
        stated=frozenset(stated),
        emulated=emulated,
        switches=_cells(stated, (name for name in stated if name.startswith(EXTRA_PREFIX))),
        status=stated.get("status", "ok"),
        memory_stage=STAGES_BY_MEMORY_RANK.get(stated.get("memory_rank", ""), "fullest"),
        memory_is_measured=measurements.is_measured("memory_evidence"),
        tokens_per_s_per_device=measurements.speed(problem),
        allocated_bytes=measurements.memory_bytes("peak_allocated_gib"),
        reserved_bytes=measurements.memory_bytes("peak_reserved_gib"),
        device_bytes=measurements.memory_bytes("peak_device_gib"),
        unread=tuple(measurements.errors),
    )


def _resized(cluster: Cluster, stated: dict[str, str]) -> Cluster:
    """Return the cluster with the sizes that a row states."""
    settings = convert_fields(Cluster, "cluster", _other_settings(stated))
    for setting, size_bytes in _sizes_bytes(stated).items():
        settings[f"{setting}_bytes"] = size_bytes
    return replace(cluster, **settings)


def _sizes_bytes(stated: dict[str, str]) -> dict[str, int]:
    """Return the sizes of memory that a row states, by the cluster's setting."""
    sizes_bytes = {}
    for column, setting in SETTINGS_BY_GIB_COLUMN.items():
        size_gib = _positive_number(stated, column)
        if size_gib:
            sizes_bytes[setting] = round(size_gib * GIB)
    return sizes_bytes


def _other_settings(stated: dict[str, str]) -> dict[str, str]:
    """Return the row's cells on the cluster, but for its device and its sizes of memory."""
    return {
        column: _without_zero_decimal(text)
        for column, text in stated.items()
        if column not in ("device", *SETTINGS_BY_GIB_COLUMN)
    }


@cache
def _recipe_value(field: str, text: str) -> Any:
    return recipe_value(field, _without_zero_decimal(text))


@cache
def _model(cells: Cells, seq_len: int) -> Model:
    section = _as_section(cells)
    if "layer_pattern" in section:
        # Megatron parts stages with |, and adds a / and some blocks for each depth of MTP.
        pattern, *depths = section["layer_pattern"].upper().replace("|", "").split("/")
        section = {"mtp_layers": len(depths)} | section | {"layer_pattern": pattern}
    # Published tables state neither the norm nor the positions. A model whose MLP has no gate is
    # taken to have GPT's, or Nemotron-H's if it has Mamba-2 blocks.
    if "norm" not in section and not convert("gated_mlp", section.get("gated_mlp", True), bool):
        if MAMBA in section.get("layer_pattern", ""):
            section = {"activation": "relu2", "rope_share": 0} | section
        else:
            section = {"norm": "layernorm", "learned_positions": seq_len} | section
    # A spreadsheet may hold 0 for what a dense model does not have.
    for column in ("experts", "dense_layers", *OPTIONAL_WIDTHS):
        if section.get(column) == "0":
            del section[column]
    return build_model(section)


@cache
def _job(cells: Cells) -> Job:
    section = _as_section(cells)
    require_keys("job", section, ["seq_len", "global_batch"])
    if section.get("lora_rank") == "0":
        del section["lora_rank"]
    if "max_length" in section and "mean_length" not in section:
        raise BadInput("max_length needs mean_length.")
    if "mean_length" in section:
        mean = section.pop("mean_length")
        longest = section.pop("max_length", section["seq_len"])
        section["lengths"] = build_lengths([mean, longest])
    section["lora_targets"] = parse_lora_targets(section.get("lora_targets"))
    return build(Job, "job", section)


def _cells(stated: dict[str, str], columns: Iterable[str]) -> Cells:
    return tuple((column, stated[column]) for column in columns if column in stated)


def _as_section(cells: Cells) -> dict[str, Any]:
    return {column: _without_zero_decimal(text) for column, text in cells}


def _without_zero_decimal(text: str) -> str:
    # Data frames write a column with empty cells as floats, so 1.0 may be a count or a truth value.
    return text.removesuffix(".0")


def _positive_number(stated: dict[str, str], column: str) -> float | None:
    """Return the number in a column, or None if it is empty. Raise BadInput for anything else."""
    if column not in stated:
        return None
    try:
        number = float(stated[column])
    except ValueError:
        raise BadInput(
            f"{column}={stated[column]} is not a number, or could be two. "
            "Use a decimal point, and no separators."
        ) from None
    if not 0 < number < 2**53:
        raise BadInput(f"{column}={stated[column]} must be a number greater than 0.")
    return number
