"""A run table's rows as problems, recipes and measurements. No label is ever read."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args, get_type_hints

from autotune.frameworks.legality import completed
from autotune.inputs.config.axes import recipe_value
from autotune.inputs.config.clusters import build_cluster
from autotune.inputs.config.frameworks import build_framework, profile_name
from autotune.inputs.config.jobs import targets
from autotune.inputs.config.lengths import build_lengths
from autotune.inputs.config.models import build_model
from autotune.inputs.config.presets import Presets, preset_called
from autotune.inputs.config.spelling import squashed
from autotune.inputs.config.typed import build, convert, convert_fields, require_keys
from autotune.inputs.files import read_mapping
from autotune.inputs.tables.column_names import is_misspelling, other_names, with_our_names
from autotune.inputs.tables.csv_file import CsvTable, from_text, read_table
from autotune.inputs.tables.numbers import write_plainly
from autotune.rules.arithmetic import check_arithmetic
from autotune.rules.jobs import check_targets
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput, suggest
from autotune.schema.framework import Framework
from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.outcome import Evidence, Status
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, RECIPE_FIELDS, Recipe
from autotune.schema.units import GIB

MODEL_COLUMNS = tuple(
    field.name for field in fields(Model) if field.name not in ("name", "approximate")
)
JOB_COLUMNS = (
    *("seq_len", "global_batch", "adapter", "lora_rank", "lora_targets", "expert_imbalance"),
    *("mean_length", "max_length", "packing"),
)
CLUSTER_COLUMNS = (
    "device",
    "devices",
    "devices_per_node",
    "device_memory_gib",
    "nic_gbps_per_node",
)
OUTCOME_COLUMNS = (
    "status",
    "step_time_s",
    "tokens_per_s_per_device",
    "peak_allocated_gib",
    "peak_reserved_gib",
)
COLUMNS = (
    "framework",
    *MODEL_COLUMNS,
    *JOB_COLUMNS,
    *CLUSTER_COLUMNS,
    "dp",
    *RECIPE_FIELDS,
    *OUTCOME_COLUMNS,
    "emulated",
    *("memory_rank", "time_evidence", "memory_evidence"),
)
# The columns that say what a run showed. They change no prediction.
RESULT_COLUMNS = (*OUTCOME_COLUMNS, "memory_rank", "time_evidence", "memory_evidence")
# For the columns that hold one of a few words: those words, and then other words for them.
RESULT_WORDS = {
    "status": get_args(Status),
    "time_evidence": get_args(Evidence),
    "memory_evidence": get_args(Evidence),
    "memory_rank": ("0", "max"),
}
OTHER_WORDS = {
    "status": {
        **dict.fromkeys(("success", "succeeded", "finished", "completed", "done"), "ok"),
        **dict.fromkeys(("out of memory", "out_of_memory", "out-of-memory", "cuda oom"), "oom"),
        **dict.fromkeys(("fail", "failure", "error", "crashed"), "failed"),
    },
    "memory_rank": {"0.0": "0", "first": "0"},
    # Hugging Face's gradient_checkpointing is a switch.
    "recompute": {"true": "full", "yes": "full", "false": "none", "no": "none"},
}
MOST_WORDS_QUOTED = 5
NOT_STATED = ("", "na", "n/a", "#n/a", "nan", "null", "-")
TYPES = {
    name: {hint, *get_args(hint)}
    for kind in (Model, Job, Cluster, Recipe)
    for name, hint in get_type_hints(kind).items()
}
IS_COUNT = {  # of each numeric column
    **{
        column: float not in TYPES[column]
        for column in COLUMNS
        if TYPES.get(column, set()) & {int, float, bool}
    },
    **dict.fromkeys(("dp", "max_length", "memory_rank"), True),
    **dict.fromkeys(("mean_length", "device_memory_gib", *OUTCOME_COLUMNS[1:]), False),
}

Cells = tuple[tuple[str, str], ...]  # the stated ones, as (column, text)


@dataclass(frozen=True, kw_only=True)
class RunRow:
    problem: Problem
    recipe: Recipe
    stated: frozenset[str]  # the columns that are not empty
    status: str
    first_stage_only: bool  # the memory figures are of the first pipeline stage
    memory_is_measured: bool
    emulated: bool = False
    switches: Cells = ()  # of the user's script
    # What was measured. A figure with any other evidence is None.
    tokens_per_s_per_device: float | None
    allocated_bytes: float | None
    reserved_bytes: float | None
    unread: tuple[str, ...]  # what is wrong with each measurement that is not a figure

    @property
    def finished(self) -> bool:
        """It ran far enough for its figures to count."""
        return self.status in ("ok", "pruned")

    @property
    def timed(self) -> bool:
        return self.finished and bool(self.tokens_per_s_per_device)

    @property
    def fitted(self) -> bool | None:
        """None if the row does not show it."""
        if self.status == "oom":
            return False if self.memory_is_measured else None
        measured = self.tokens_per_s_per_device or self.allocated_bytes or self.reserved_bytes
        return True if self.finished and measured and self.memory_is_measured else None


def read_run_table(
    path: Path, presets: Presets, *, like: Problem | None = None
) -> tuple[CsvTable, list[RunRow | BadInput]]:
    """Each row, or what is wrong with it. A row that names the device or the framework of `like` gets its figures."""
    as_written, reader = read_table(path, [*COLUMNS, *other_names(COLUMNS)]), _Reader(presets, like)
    table = with_our_names(path, as_written, COLUMNS, partial(_may_be_a_setting, presets))
    write_plainly(path, table, IS_COUNT)
    # Joined tables may have a column under two names. Where a row fills both, the one with our name counts.
    ours_last = sorted(
        range(len(table.columns)), key=lambda index: as_written.columns[index] in COLUMNS
    )
    rows: list[RunRow | BadInput] = []
    for cells in table.rows:
        stated = {}
        for index in ours_last:
            column = table.columns[index]
            text = unicodedata.normalize("NFKC", from_text(cells[index])).strip().lower()
            if text not in NOT_STATED:
                stated[column] = OTHER_WORDS.get(column, {}).get(text, text)
        try:
            rows.append(reader.row(stated))
        except BadInput as error:
            rows.append(error)
    return replace(table, notes=(*table.notes, *reader.notes())), rows


def _may_be_a_setting(presets: Presets, column: str, text: str) -> bool:
    """Return whether a cell could be a value of that column, and so change a prediction."""
    if column in RESULT_COLUMNS or text in NOT_STATED:
        return False
    if column == "framework":
        return profile_name(text, presets) is not None
    if text in ("true", "false", "yes", "no"):
        return True
    if column in IS_COUNT:
        return text[0].isdigit()
    words = {word for word in TYPES.get(column, ()) if isinstance(word, str)}
    return not words or text in words


def faults_of(table: CsvTable, rows: Sequence[RunRow | BadInput]) -> list[str]:
    """One for each row that cannot be priced, or finished with a measurement that is not a figure."""
    return [
        f"Line {line}: {row if isinstance(row, BadInput) else row.unread[0]}"
        for line, row in zip(table.lines, rows, strict=True)
        if isinstance(row, BadInput) or (row.unread and row.finished)
    ]


class _Reader:
    """Rows repeat their model, cluster and framework, so each is built once."""

    def __init__(self, presets: Presets, like: Problem | None) -> None:
        self._presets, self._like = presets, like
        self._cluster = cache(self._build_cluster)
        self._framework = cache(self._build_framework)
        self._unknown_words: dict[str, set[str]] = defaultdict(set)  # by column

    def notes(self) -> Iterator[str]:
        """Yield what was made of the unknown words in the rows so far."""
        for column, words in self._unknown_words.items():
            setting = f"{column}={','.join(sorted(words)[:MOST_WORDS_QUOTED])}"
            if column == "framework":
                profiles = ", ".join(self._presets["framework"])
                yield f"{setting} has no profile, and is priced as generic. The profiles are: {profiles}."
            elif column == "memory_rank":
                yield f"{setting} is neither 0 nor max, and is taken as max."
            else:
                known = ", ".join(RESULT_WORDS[column])
                yield f"{setting} is unknown, so those runs' figures are not used. Choose from: {known}."

    def row(self, stated: dict[str, str]) -> RunRow:
        for column, words in RESULT_WORDS.items():
            if column in stated and stated[column] not in words:
                self._unknown_words[column].add(stated[column])

        def cells(columns: tuple[str, ...]) -> Cells:
            return tuple((column, stated[column]) for column in columns if column in stated)

        recipe_fields = {field: _recipe_value(field, text) for field, text in cells(RECIPE_FIELDS)}
        dp = _number("dp", stated)
        if dp and "devices" not in stated:
            split = math.prod(int(recipe_fields.get(field) or 1) for field in ("tp", "cp", "pp"))
            stated = stated | {"devices": f"{dp * split:.0f}"}
        job = _job(cells(JOB_COLUMNS))
        emulated = convert("emulated", _without_zero_decimal(stated.get("emulated", "false")), bool)
        problem = Problem(
            model=_model(cells(MODEL_COLUMNS), job.seq_len),
            job=job,
            cluster=self._cluster(cells(CLUSTER_COLUMNS)),
            framework=self._framework(stated.get("framework", "generic")),
            emulate=emulated,
        )
        recipe_fields.setdefault("precision", problem.cluster.default_precision)
        if recipe_fields.get("pp_schedule") == "interleaved":
            recipe_fields.setdefault("vpp", 2)
        recipe = completed(problem, recipe_fields)
        check_targets(problem)
        check_arithmetic(problem, recipe, dp)

        unread = []

        def measured(column: str, evidence: str, unit: Callable[[float], float]) -> float | None:
            try:
                figure = _number(column, stated)
            except BadInput as error:  # a run that did not finish may have a 0 or a word here
                unread.append(str(error))
                return None
            return (
                unit(figure) if figure and stated.get(evidence, "measured") == "measured" else None
            )

        return RunRow(
            problem=problem,
            recipe=recipe,
            stated=frozenset(stated),
            emulated=emulated
            if "emulated" in stated
            else problem.framework.built_in and problem.emulates(recipe),
            switches=tuple(
                (column, text) for column, text in stated.items() if column.startswith(EXTRA_PREFIX)
            ),
            status=stated.get("status", "ok"),
            first_stage_only=stated.get("memory_rank") == "0",
            memory_is_measured=stated.get("memory_evidence", "measured") == "measured",
            tokens_per_s_per_device=measured("tokens_per_s_per_device", "time_evidence", float)
            or measured("step_time_s", "time_evidence", problem.tokens_per_s_per_device),
            allocated_bytes=measured(
                "peak_allocated_gib", "memory_evidence", lambda gib: gib * GIB
            ),
            reserved_bytes=measured("peak_reserved_gib", "memory_evidence", lambda gib: gib * GIB),
            unread=tuple(unread),
        )

    def _build_cluster(self, cells: Cells) -> Cluster:
        section: dict[str, Any] = dict(cells)
        require_keys("cluster", section, ["device", "devices"])
        section["device"] = (
            preset_called(section["device"], self._presets["cluster"]) or section["device"]
        )
        if self._like and squashed(section["device"]) == squashed(self._like.cluster.device):
            return _resized(self._like.cluster, section)
        catalogue = [name for name in self._presets["cluster"] if name != "local"]
        if section["device"] not in catalogue:
            raise BadInput(
                f"device={section['device']} is not in the catalogue. {suggest(section['device'], catalogue)}"
            )
        if gib := _number("device_memory_gib", section):
            section["memory"] = f"{gib * GIB:.0f}B"
        section.pop("device_memory_gib", None)
        return build_cluster(section, self._presets, here=False)[0]

    def _build_framework(self, name: str) -> Framework:
        name = profile_name(name, self._presets) or name
        if self._like and name == self._like.framework.name:
            return self._like.framework
        if name not in self._presets["framework"]:
            self._refuse_misspelt_framework(name)
            self._unknown_words["framework"].add(name)
            name = "generic"
        section = read_mapping(self._presets["framework"][name].path)
        return build_framework({key: value for key, value in section.items() if key != "defaults"})

    def _refuse_misspelt_framework(self, name: str) -> None:
        for profile, preset in self._presets["framework"].items():
            for spelling in (profile, *read_mapping(preset.path).get("aliases", ())):
                if is_misspelling(name, str(spelling)):
                    raise BadInput(
                        f"framework={name} has no profile. Did you mean {spelling}? For another framework, use generic."
                    )


def _resized(cluster: Cluster, stated: dict[str, str]) -> Cluster:
    sizes = {
        name: _without_zero_decimal(text)
        for name, text in stated.items()
        if name not in ("device", "device_memory_gib")
    }
    gib = _number("device_memory_gib", stated)
    memory_bytes = round(gib * GIB) if gib else cluster.memory_bytes
    return replace(cluster, **convert_fields(Cluster, "cluster", sizes), memory_bytes=memory_bytes)


@cache
def _recipe_value(field: str, text: str) -> Any:
    return recipe_value(field, _without_zero_decimal(text))


@cache
def _model(cells: Cells, seq_len: int) -> Model:
    section: dict[str, Any] = {column: _without_zero_decimal(text) for column, text in cells}
    # Published tables do not state the norm or the positions. A model with a plain MLP is taken to have GPT's.
    if "norm" not in section and not convert("gated_mlp", section.get("gated_mlp", True), bool):
        section = {"norm": "layernorm", "learned_positions": seq_len} | section
    # A spreadsheet may hold 0 for what a dense model does not have.
    for column in ("experts", "dense_layers", "kv_lora_rank", "q_lora_rank"):
        if section.get(column) == "0":
            del section[column]
    return build_model(section)


@cache
def _job(cells: Cells) -> Job:
    section: dict[str, Any] = {column: _without_zero_decimal(text) for column, text in cells}
    require_keys("job", section, ["seq_len", "global_batch"])
    if section.get("lora_rank") == "0":
        del section["lora_rank"]
    if "max_length" in section and "mean_length" not in section:
        raise BadInput("max_length needs mean_length.")
    mean, most = section.pop("mean_length", None), section.pop("max_length", section["seq_len"])
    lengths = build_lengths(mean and [mean, most])
    return build(
        Job,
        "job",
        section | {"lengths": lengths, "lora_targets": targets(section.get("lora_targets"))},
    )


def _without_zero_decimal(text: str) -> str:
    """Data frames write a column with gaps as floats, so 1.0 may be a count or a truth value."""
    return text.removesuffix(".0")


def _number(column: str, stated: dict[str, str]) -> float | None:
    if column not in stated:
        return None
    try:
        number = float(stated[column])
    except ValueError:
        reason = "is not a number, or could be two. Use a decimal point, and no separators"
        raise BadInput(f"{column}={stated[column]} {reason}.") from None
    if not 0 < number < 2**53:
        raise BadInput(f"{column}={stated[column]} must be a number greater than 0.")
    return number
