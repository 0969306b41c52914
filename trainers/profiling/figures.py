"""Turn the runs of one kind of layer into figures for one token."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast

from autotune.schema.profile import AttentionRecord, FiguresRecord, Modes

from .recorder import Reading
from .runs import AUTOCAST, BF16, FROZEN_FP32, MODES, LayerRun, Mode
from .sampling import Sample

DECIMALS = 4


class LayerFigures:
    """The figures of one kind of layer, from its runs at one length or two."""

    def __init__(
        self, samples: Sequence[Sample], lengths: Sequence[int], kind: Hashable, layers: int
    ) -> None:
        self._lengths = lengths
        self._rows = samples[0].rows
        self._runs = [
            {mode: run.layers[kind] for mode, run in sample.runs.items()} for sample in samples
        ]
        # Some models run a layer several times, as ALBERT does.
        self.calls = samples[0].runs[BF16].calls[kind] / layers

    @property
    def input_bytes(self) -> Modes:
        """The size of one token's input."""
        tokens = self._rows * self._lengths[0]
        return as_modes([self.calls * self._runs[0][mode].input_bytes / tokens for mode in MODES])

    @property
    def cast_parameters(self) -> int:
        """The parameters that autocast copies to 16 bits."""
        return self._runs[0][AUTOCAST].cast_parameters

    def of_block(self, path: str, window: int | None, *, of_any_length: bool) -> FiguresRecord:
        """Return a block's figures. Unless it is `of_any_length`, its keys stay as many."""

        def reading(run: LayerRun) -> Reading:
            return run.readings.get(path, Reading())

        def saved_bytes(run: LayerRun) -> float:
            return self.calls * reading(run).saved_bytes

        def transient_bytes(run: LayerRun) -> float:
            saved_by_layer = sum(other.saved_bytes for other in run.readings.values())
            return reading(run).peak_bytes - saved_by_layer

        def work(name: str) -> tuple[float, float]:
            return self._per_token(lambda run: self.calls * getattr(reading(run), name), BF16)

        operators = [self.calls * reading(runs[BF16]).operators for runs in self._runs]
        return {
            "saved_bytes": self._by_mode(saved_bytes),
            "transient_bytes": self._by_mode(transient_bytes),
            "weight_flops": work("weight_flops"),
            "mixing_flops": work("mixing_flops"),
            "moved_bytes": work("moved_bytes"),
            "operators": _line_through(self._lengths, operators),
            "attention": self._attention(path, window, of_any_length),
            "new_inputs": list(self._runs[0][FROZEN_FP32].new_inputs),
        }

    def _by_mode(self, figure: Callable[[LayerRun], float]) -> tuple[Modes, Modes]:
        lines = [self._per_token(figure, mode) for mode in MODES]
        fixed, per_key = zip(*lines, strict=True)
        return as_modes(fixed), as_modes(per_key)

    def _per_token(self, figure: Callable[[LayerRun], float], mode: Mode) -> tuple[float, float]:
        short, long = self._lengths[0], self._lengths[-1]
        # A mode that ran at one length only is taken to grow as BF16 does.
        with_both = mode if mode in self._runs[-1] else BF16
        at_short, at_long = (figure(self._runs[end][with_both]) / self._rows for end in (0, -1))
        per_token = figure(self._runs[0][mode]) / self._rows / short
        if short == long or not at_short:
            return _rounded(per_token), 0
        _, per_key = _line_through(self._lengths, (at_short / short, at_long / long))
        if per_key >= 0:
            return _rounded(per_token - per_key * short), per_key
        # Some of it is the same at any length, and so too small to matter in a real job.
        marginal = (at_long - at_short) / (long - short)
        return _rounded(per_token + marginal - at_short / short), 0

    def _attention(
        self, path: str, window: int | None, of_any_length: bool
    ) -> list[AttentionRecord]:
        length, records = self._lengths[-1], []
        reading = self._runs[-1][BF16].readings.get(path, Reading())
        for (call, keys), queries in reading.attention.items():
            spans_sequence = of_any_length and keys >= length
            if len(self._lengths) > 1:  # Whisper's cross-attention has as many keys at any length.
                shorter = self._runs[0][BF16].readings[path].attention
                spans_sequence = (call, keys) not in shorter
            record = call._replace(
                queries=_rounded(self.calls * queries / (self._rows * length)),
                keys=None if spans_sequence else keys,
                window=window,
            )
            records.append(cast(AttentionRecord, record._asdict()))
        return records


def assumed_figures(
    linears: Mapping[str, tuple[int, int]], matrix_elements: int, attention: Any = None
) -> FiguresRecord:
    """Return the figures of a block that did not run, from its matrices alone.

    Each linear layer is taken to save its input, and the operator after it to save its output.
    """
    elements = sum(map(sum, linears.values()))
    saved = [elements * (2 if mode.autocast else mode.dtype.itemsize) for mode in MODES]
    nothing = as_modes([0] * len(MODES))
    return {
        "saved_bytes": (as_modes(saved), nothing),
        "transient_bytes": (nothing, nothing),
        "weight_flops": (2 * matrix_elements, 0),
        "mixing_flops": (0, 0),
        "moved_bytes": (2 * elements * BF16.dtype.itemsize, 0),
        "operators": (8 * len(linears), 0),
        "attention": [attention._asdict()] if attention else [],
        "new_inputs": [],
    }


def as_modes(values: Sequence[float]) -> Modes:
    """Return one figure for each of MODES, rounded to keep a profile short."""
    return cast(Modes, tuple(map(_rounded, values)))


def _line_through(lengths: Sequence[int], values: Sequence[float]) -> tuple[float, float]:
    """Return the intercept and the slope of the line through one point or two."""
    slope = (values[-1] - values[0]) / max(1, lengths[-1] - lengths[0])
    return _rounded(values[0] - slope * lengths[0]), _rounded(slope)


def _rounded(value: float) -> float:
    rounded = round(float(value), DECIMALS)
    return int(rounded) if rounded.is_integer() else rounded
