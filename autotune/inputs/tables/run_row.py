"""A row of a run table, once it has been read."""

from dataclasses import dataclass
from typing import Literal

from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

Cells = tuple[tuple[str, str], ...]
"""Some of a row's cells that are not empty, each as its column and its text."""
MemoryStage = Literal["first", "last", "fullest"]


@dataclass(frozen=True, kw_only=True)
class RunRow:
    """One training run: its problem, its recipe and what it measured.

    A figure whose evidence is anything but a measurement is None.
    """

    problem: Problem
    recipe: Recipe
    stated: frozenset[str]
    """The columns that are not empty."""
    status: str
    memory_stage: MemoryStage
    """The pipeline stage that the memory figures are of."""
    memory_is_measured: bool
    emulated: bool = False
    switches: Cells = ()
    """The switches of the user's own script, from the `extra.*` columns."""
    tokens_per_s_per_device: float | None
    allocated_bytes: float | None
    reserved_bytes: float | None
    device_bytes: float | None
    """The peak as nvidia-smi shows it: the reserved memory, and the driver's context."""
    unread: tuple[str, ...]
    """A message for each measurement that is not a valid number."""

    @property
    def finished(self) -> bool:
        """Whether the run went far enough for its figures to count."""
        return self.status in ("ok", "pruned")

    @property
    def timed(self) -> bool:
        """Whether the run finished, and has a measured speed."""
        return self.finished and bool(self.tokens_per_s_per_device)

    @property
    def fitted(self) -> bool | None:
        """Whether the run fitted in memory, or None if the row does not show it."""
        if not self.memory_is_measured:
            return None
        if self.status == "oom":
            return False
        has_a_figure = self.tokens_per_s_per_device or self.has_peak
        return True if self.finished and has_a_figure else None

    @property
    def is_measured(self) -> bool:
        """Whether the run shows its speed, or whether it fitted."""
        return self.timed or self.fitted is not None

    @property
    def has_peak(self) -> bool:
        """Whether the run has a measured peak of any kind."""
        return bool(self.allocated_bytes or self.reserved_bytes or self.device_bytes)
