"""Give the request of a plan with `max` at any size, and say which sizes are open to it."""

from functools import cached_property
from typing import Literal

from autotune.frameworks.legality import unlaunchable
from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.largest import OpenRequest, Settings
from autotune.inputs.config.maximum import GLOBAL_BATCH_KEY, MICRO_BATCH_KEY, SEQ_LEN_KEY
from autotune.planning.history import estimator_for
from autotune.planning.ranker import LOW_MEMORY_FIELDS, Ranker
from autotune.planning.ranking import Estimator
from autotune.planning.suggestions import LOWEST_MEMORY, SHORTEST_SEQ_LEN
from autotune.priors.uncertainty import SAFE
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Axes
from autotune.schema.request import Request
from autotune.search.space import Space

LONGEST_SEQ_LEN = 2**24  # `Job` takes no more, of tokens or of sequences.
LARGEST_MICRO_BATCH = 4096
FINE_STEP_TOKENS = SHORTEST_SEQ_LEN
# With one, no gradient would be held during a forward pass, and the answer would not survive
# gradient accumulation.
MICRO_BATCHES_PER_STEP = 2

Limit = Literal["memory", "positions", "data", "global_batch", "rules", "search"]


class Sizer:
    """A sizer gives one job's request at any size. `settings` change the job or its cluster."""

    def __init__(self, request: OpenRequest, settings: Settings | None = None) -> None:
        self.request = request
        self.is_length = request.key == SEQ_LEN_KEY
        self._settings = dict(settings or {})
        self.stand_in = request.with_settings(self._settings)
        self.has_own_batch = request.has_own_batch
        if GLOBAL_BATCH_KEY in self._settings:
            self.has_own_batch = self._settings[GLOBAL_BATCH_KEY] != AUTO
        self.ranker = Ranker.for_plan(request)
        stated = request.search.min_fit_probability
        self.fit_probability = SAFE if stated is None else stated
        self._requests: dict[int, Request] = {}

    def at(self, size: int) -> Request:
        """Return the request with this number in place of `max`, or raise BadInput."""
        if size not in self._requests:
            settings = {**self._settings, **self.settings_at(size)}
            self._requests[size] = self.request.with_settings(settings)
        return self._requests[size]

    def settings_at(self, size: int) -> dict[str, int]:
        """Return what to type in place of `max`. A default batch must not cap the micro-batch."""
        if self.is_length or self.has_own_batch:
            return {self.request.key: size}
        batch = MICRO_BATCHES_PER_STEP * size * self.stand_in.problem.cluster.devices
        return {MICRO_BATCH_KEY: size, GLOBAL_BATCH_KEY: batch}

    @cached_property
    def ceiling(self) -> tuple[int, Limit]:
        """The size that no memory would let the job pass, and the reason."""
        problem = self.stand_in.problem
        if not self.is_length:
            if self.has_own_batch:
                return problem.job.global_batch, "global_batch"
            most = LONGEST_SEQ_LEN // (MICRO_BATCHES_PER_STEP * problem.cluster.devices)
            return min(LARGEST_MICRO_BATCH, most), "search"
        model = problem.model
        positions = model.learned_positions or (model.profiled.seq_len if model.profiled else None)
        longest = positions or LONGEST_SEQ_LEN
        if problem.job.padded:
            settings = {SEQ_LEN_KEY: longest, GLOBAL_BATCH_KEY: problem.job.global_batch}
            longest_row = self.request.with_settings(self._settings | settings).problem.job.seq_len
            if longest_row < longest:
                return longest_row, "data"
        return longest, "positions" if positions else "search"

    @property
    def smallest(self) -> int:
        """The least size that is tried. A length must hold the prompt and the images."""
        if not self.is_length:
            return 1
        job = self.stand_in.problem.job
        prompt_len = job.prompt_len if job.task == "grpo" else 0
        steps = max(prompt_len, job.image_tokens) // FINE_STEP_TOKENS + 1
        return min(steps * FINE_STEP_TOKENS, self.ceiling[0])

    @cached_property
    def estimator(self) -> Estimator:
        """The prior, corrected by any history."""
        return estimator_for(self.stand_in, lambda note: None)

    @cached_property
    def has_an_export(self) -> bool:
        """Whether the job is for a framework's export, and has one at an ordinary size."""
        request = self.stand_in
        if request.problem.framework.built_in or self.ranker.own_command:
            return False
        try:
            recipes = low_memory_space(self.ranker, request, request.axes).recipes
        except BadInput:
            return False
        return not unlaunchable(request.problem, recipes[0])


def searched_axes(ranker: Ranker, axes: Axes) -> Axes:
    """Return the axes with the fields opened that a plan searches unasked if memory is short."""
    if axes["offload"] is not None and not (ranker.refines and axes["recompute"] is None):
        return axes
    # Under FSDP, gradients stay unsharded between micro-batches unless each one is synced.
    opened = (*LOW_MEMORY_FIELDS, "sync_each_batch") if ranker.refines else LOW_MEMORY_FIELDS
    return axes | {field: None for field in opened if axes[field] == ()}


def low_memory_space(ranker: Ranker, request: Request, axes: Axes) -> Space:
    """Return those of a plan's recipes among which the smallest is, or raise BadInput."""
    axes = searched_axes(ranker, axes)
    pins = {field: values for field, values in LOWEST_MEMORY.items() if axes[field] is None}
    try:
        return ranker.space(request.problem, axes | pins)
    except BadInput:  # A field that the user pinned may need one of the other values.
        return ranker.space(request.problem, axes)
