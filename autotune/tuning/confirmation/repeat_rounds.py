"""Finalists run again in interleaved rounds, so that drift falls on all of them alike."""

from collections import defaultdict
from collections.abc import Sequence

from autotune.schema.result import Repeat
from autotune.schema.trial import Trial


class RepeatRounds:
    """This is a series of rounds of repeats. In a round, each of the same finalists runs once."""

    def __init__(self, trials: Sequence[Trial], repeats: Sequence[Repeat], rounds: int) -> None:
        """Find the series' own repeats among `repeats`, which are all those of the sweep."""
        self.trials = sorted(trials, key=lambda trial: trial.number)
        self.numbers = tuple(trial.number for trial in self.trials)
        self._rounds = rounds
        # Other finalists mean new rounds, so that these ones meet each other.
        own_repeats = [repeat for repeat in repeats if repeat.finalists == self.numbers]
        self.repeats = own_repeats[: rounds * len(trials)]
        self.whole_rounds = len(self.repeats) // len(trials)

    def rest_of_round(self) -> list[Trial]:
        """Return the finalists that have yet to run in this round, or none after the last round."""
        if self.whole_rounds >= self._rounds:
            return []
        first = self.whole_rounds % len(self.trials)  # each round begins with another finalist
        order = [*self.trials[first:], *self.trials[:first]]
        done = len(self.repeats) % len(self.trials)
        return order[done:]


def whole_rounds(repeats: Sequence[Repeat]) -> list[list[Repeat]]:
    """Return the repeats by round, in order, without any round that was left unfinished."""
    rounds = []
    begun: dict[tuple[int, ...], list[Repeat]] = defaultdict(list)
    for repeat in repeats:
        begun[repeat.finalists].append(repeat)
        if len(begun[repeat.finalists]) == len(repeat.finalists):
            rounds.append(begun.pop(repeat.finalists))
    return rounds
