"""Find the memory with which a job that does not fit would, quickly enough for a table's row."""

from autotune.planning.estimate import Estimate
from autotune.planning.suggestions import SAFE_FIT_PROBABILITY, Suggester


class MemorySuggester(Suggester):
    """This suggester tries only more memory. The other changes take ten times as long to search."""

    def least_memory(self, smallest: Estimate) -> str | None:
        """Return the host's memory, or else the device's, with which a recipe safely fits."""
        suggestion = self._more_host_memory() or self.more_memory(smallest)
        fits = suggestion.estimate.prediction.fit_probability >= SAFE_FIT_PROBABILITY
        return suggestion.overrides if fits else None
