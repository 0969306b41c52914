"""Watch a Hugging Face Trainer: its ordinary steps are timed, and one more has the worst batch."""

import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..meter import most_resident_bytes
from .counting import count
from .describe import describe_trainer
from .in_force import settings_as_loaded, settings_in_force
from .isolation import drop_callbacks
from .patching import wrap
from .steps import StepWatcher
from .trial import Trial
from .worst_batch import is_stream, scan, worst_micro_batch

WORST_MICRO_BATCHES = 2
"""The second meets the gradients that the first has left. Any later one would be the same."""
TOO_OLD = "Its transformers is older than 4.46, which the hook needs. Upgrade it."


def watch(trainer_class: Any, trial: Trial, origins: list[dict[str, Any]]) -> None:
    """Make the first call of `train` a trial. `origins` says where the arguments came from."""

    def train(original: Any, trainer: Any, *_: Any, **__: Any) -> Any:
        trial.uses_trainer = True
        if not hasattr(trainer, "get_batch_samples"):
            trial.end(trainer.args.process_index, error=TOO_OLD)
        drop_callbacks(trainer)
        trainer.add_callback(TrialCallback(trainer, trial, origins[-1] if origins else {}))
        return original(trainer)  # Without its arguments, it resumes from no checkpoint.

    wrap(trainer_class, "train", train)


class TrialCallback(StepWatcher):
    """This reports the set-up and each step of one rank, and ends the trial."""

    def __init__(self, trainer: Any, trial: Trial, origin: dict[str, Any]) -> None:
        super().__init__(trainer)
        self._trial = trial
        self._rank = trainer.args.process_index
        self._has_own_optimizer = trainer.optimizer is not None or _deepspeed_names_one(trainer)
        self._as_loaded = settings_as_loaded(trainer)
        self._longest_rows = self._find_longest_rows()
        self._setup = describe_trainer(trainer) | {
            "origin": origin,
            "longest_rows": self._longest_rows,
            "resident_bytes": most_resident_bytes(),
        }
        self._memory_caveat = ""
        self._wait_s = 0.0  # for data, in the step that is under way

        wrap(trainer, "get_batch_samples", self._get_batch_samples)
        if hasattr(trainer, "set_initial_training_values"):
            wrap(trainer, "set_initial_training_values", self._plan_enough_steps)
        # The model may not even fit as it is wrapped, so the driver hears of it now.
        self._report_setup(has_begun=False)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Report the settings again, now that all of them have taken effect."""
        self._setup.setdefault("planned_steps", state.max_steps)
        self._report_setup(has_begun=True)
        self._clock.restart()

    def step_ended(self, figures: dict[str, Any]) -> None:
        """Report the step. The one after the ordinary steps had the worst batch."""
        if self._steps > self._trial.steps:
            self._trial.end(self._rank, memory_caveat=self._memory_caveat, **figures)
        self._trial.report(
            self._rank,
            "step",
            **figures,
            **count(self._batches),
            **self.step_losses(),
            wait_s=self._wait_s,
        )
        self._wait_s = 0.0

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """End a trial whose training was over before the worst batch."""
        self._trial.end(self._rank, memory_caveat="ordinary batches, since the training ended")

    def _report_setup(self, *, has_begun: bool) -> None:
        settings = settings_in_force(self._trainer, has_own_optimizer=self._has_own_optimizer)
        settings |= self._as_loaded
        self._trial.report(
            self._rank, "setup", **self._setup, settings=settings, has_begun=has_begun
        )

    def _find_longest_rows(self) -> dict[str, Any] | None:
        dataset, known = self._trainer.train_dataset, self._trial.longest_rows
        if known and not is_stream(dataset) and len(dataset) == known["rows"]:
            return known
        try:
            return scan(self._trainer)
        except Exception:  # The user's data and collator may be of any kind.
            return None

    def _plan_enough_steps(self, original: Any, args: Any, *others: Any, **kwargs: Any) -> Any:
        """Note how long the real training is, and lengthen one that is shorter than a trial."""
        values = original(args, *others, **kwargs)
        self._setup["planned_steps"] = values[-1]
        if values[-1] > self._trial.steps:
            return values
        args.max_steps = self._trial.steps + 1
        return original(args, *others, **kwargs)

    def _get_batch_samples(self, original: Any, batches: Iterator[Any], *others: Any) -> Any:
        if self._steps == self._trial.steps:
            batches = self._with_the_worst(batches)
        return original(iter(partial(self._wait_for_next, batches), None), *others)

    def _wait_for_next(self, batches: Iterator[Any]) -> Any:
        start_s = time.perf_counter()
        batch = next(batches, None)
        self._wait_s += time.perf_counter() - start_s
        return batch

    def _with_the_worst(self, batches: Iterator[Any]) -> Iterator[Any]:
        if getattr(self._trainer.args, "sample_packing", False):
            return batches  # Axolotl fills every micro-batch to the same length.
        try:
            worst = [
                worst_micro_batch(self._trainer, self._longest_rows)
                for _ in range(WORST_MICRO_BATCHES)
            ]
        except Exception as error:  # The user's data and collator may be of any kind.
            self._memory_caveat = f"ordinary batches, since the longest rows gave {error!r}"
            return batches
        self._memory_caveat = worst[0][1]
        return itertools.chain((batch for batch, _ in worst), batches)


def _deepspeed_names_one(trainer: Any) -> bool:
    """Return whether DeepSpeed's config chooses the optimizer, so that `optim` is ignored."""
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    return plugin is not None and "optimizer" in plugin.deepspeed_config
