"""`DatasetLengths` holds what is read from `job.dataset`: the tokens in each of its examples."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from autotune.schema.lengths import Lengths
from autotune.schema.tasks import TaskName

ESTIMATED = "estimate"
"""The value of `job.tokenizer` that guesses the tokens from the size of the text."""
BYTES_PER_TOKEN = 4
MOST_CUT_SHARE = 0.01  # of the examples, by the length that `job.seq_len=auto` takes
OUTLIER_RATIO = 2
SHORTEST_ROUND_LENGTH = 16
# A file of prompts does not say what GRPO makes of them, so these are TRL's defaults.
GRPO_COMPLETIONS_PER_PROMPT = 8
GRPO_COMPLETION_LEN = 512


@dataclass(frozen=True, kw_only=True)
class Cut:
    """This is what a maximum length takes from a dataset."""

    max_length: int
    examples_cut_share: float
    tokens_lost_share: float


@dataclass(frozen=True, kw_only=True)
class DatasetLengths:
    """These are the lengths of a dataset's examples, or of an even sample of them."""

    path: str
    files: int = 1
    """The number of files, since the path may be a folder or a pattern."""
    tokenizer: str | None
    """The tokenizer's folder or hub id, `ESTIMATED`, or None if the file holds token ids."""
    read_as: str
    """Which columns were read and how, in words."""
    examples: int
    """The examples in the whole file."""
    counted: tuple[tuple[int, ...], ...] = field(repr=False)
    """The tokens in each sequence of each example that was tokenised. A pair has two sequences."""
    notes: tuple[str, ...] = ()

    @property
    def is_sampled(self) -> bool:
        """Whether some of the file's examples were not tokenised."""
        return len(self.counted) < self.examples

    @cached_property
    def example_lengths(self) -> list[int]:
        """The length of each example's longest sequence, in rising order."""
        return sorted(map(max, self.counted))

    @cached_property
    def sequence_lengths(self) -> list[int]:
        """The length of each sequence, in rising order."""
        return sorted(length for example in self.counted for length in example)

    @property
    def longest(self) -> int:
        """The longest sequence that was tokenised."""
        return self.example_lengths[-1]

    @property
    def tokens(self) -> int:
        """The tokens in the whole file, before any are cut."""
        return self.tokens_within(self.longest)

    def percentile(self, percent: int) -> int:
        """Return the least length that holds this percentage of the examples whole."""
        return self.example_lengths[math.ceil(percent * len(self.counted) / 100) - 1]

    def tokens_within(self, max_length: int) -> int:
        """Return the tokens of the whole file that a maximum length keeps."""
        kept = sum(min(length, max_length) for length in self.sequence_lengths)
        return round(kept * self.examples / len(self.counted))

    def cut_at(self, max_length: int) -> Cut:
        """Return what a maximum length would cut."""
        whole = bisect_right(self.example_lengths, max_length)
        return Cut(
            max_length=max_length,
            examples_cut_share=(len(self.counted) - whole) / len(self.counted),
            tokens_lost_share=1 - self.tokens_within(max_length) / self.tokens,
        )

    def lengths_within(self, max_length: int) -> Lengths:
        """Return the distribution that training sees under a maximum length."""
        # The cut comes first, or an outlier would raise the mean of its whole stratum.
        lengths = Lengths.of_sample([min(length, max_length) for length in self.sequence_lengths])
        if self.is_sampled:  # An example outside the sample may be of any length.
            return Lengths(max=max_length, strata=lengths.strata)
        return lengths

    def padding_share(self, max_length: int, micro_batch: int) -> float:
        """Return the share that is padding, in random micro-batches padded to their longest."""
        count = len(self.counted)
        padded_len = sum(
            min(length, max_length)
            * (((rank + 1) / count) ** micro_batch - (rank / count) ** micro_batch)
            for rank, length in enumerate(self.example_lengths)
        )
        mean_len = fmean(min(length, max_length) for length in self.sequence_lengths)
        return max(0.0, round(1 - mean_len / padded_len, 9))

    @property
    def covering_length(self) -> int:
        """The shortest round length that holds nearly all the examples whole."""
        lengths = self.example_lengths
        may_be_cut = int(MOST_CUT_SHARE * len(lengths))
        if len(lengths) > 2 and lengths[-1] > OUTLIER_RATIO * lengths[-2]:
            may_be_cut = max(may_be_cut, 1)  # Even in a small file, one outlier does not decide.
        return round_length(lengths[-1 - may_be_cut])


def round_length(length: int) -> int:
    """Return the first of 16, 24, 32, 48, 64, 96 and so on that is at least `length`."""
    power = max(SHORTEST_ROUND_LENGTH, 1 << (length - 1).bit_length())
    between = power * 3 // 4
    return between if between >= max(length, SHORTEST_ROUND_LENGTH) else power


def epoch_tokens(dataset: DatasetLengths, task: TaskName, seq_len: int) -> int:
    """Return the tokens that one pass over the dataset trains on, without padding."""
    if task == "grpo":
        return dataset.examples * GRPO_COMPLETIONS_PER_PROMPT * seq_len
    return dataset.tokens_within(seq_len)


def precise_share(share: float) -> str:
    """Return a share as a percentage that reads 0% or 100% only if it is just that."""
    if 0.999 < share < 1:
        return "over 99.9%"
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{round(100 * share, 1):g}%"
