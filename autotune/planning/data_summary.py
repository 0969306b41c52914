"""Say what `job.dataset` means for the job: what is cut, what is padding, and an epoch's time."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from autotune.planning.cluster_plan import ClusterPlan
from autotune.planning.duration import DAY_S, Duration
from autotune.planning.estimate import Estimate
from autotune.schema.dataset import ESTIMATED, Cut, DatasetLengths, epoch_tokens, round_length
from autotune.schema.job import Job

PERCENTILES = (50, 90, 95, 99)
MOST_CUTS_LISTED = 5  # beside those of the jobs themselves


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """This is one pass over the dataset, with the best recipe of one job on one cluster."""

    planned: ClusterPlan = field(repr=False)
    dataset: DatasetLengths
    tokens: int
    steps: int
    duration: Duration
    padding_share: float | None
    """The share of the micro-batches that is padding, or None if they are not padded at random."""
    speedups: dict[str, float]
    """How much faster the same recipe is with `job.packing` or `job.group_by_length`."""

    @property
    def best(self) -> Estimate:
        """The recipe that the figures are for."""
        return self.planned.ranked[0]

    @property
    def time_s(self) -> float:
        """The median time, with failures and checkpoints."""
        return self.duration.days * DAY_S

    @property
    def cut(self) -> Cut:
        """What the job's maximum length cuts."""
        return self.dataset.cut_at(max_length_of(self.best.problem.job))

    def to_json(self) -> dict[str, Any]:
        """Return one entry of `dataset.epochs` in the plan's document."""
        cluster = self.planned.cluster
        return {
            "cluster": {"device": cluster.device, "devices": cluster.devices, "name": cluster.name},
            "compared": dict(self.planned.request.compared),
            **asdict(self.cut),
            "tokens": self.tokens,
            "steps": self.steps,
            "time_s": self.time_s,
            "time_interval_s": [days * DAY_S for days in self.duration.days_interval],
            "micro_batch": self.best.recipe.micro_batch,
            "padding_share": self.padding_share,
            "speedups": self.speedups,
        }


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    """A summary has the lengths of the first job's dataset, and an epoch for each job that fits."""

    dataset: DatasetLengths
    cuts: list[Cut]
    """What a few maximum lengths would cut, the shortest first."""
    epochs: list[Epoch]

    def to_json(self) -> dict[str, Any]:
        """Return `dataset` in the plan's document."""
        dataset = self.dataset
        return {
            "path": dataset.path,
            "files": dataset.files,
            "read_as": dataset.read_as,
            "tokenizer": dataset.tokenizer,
            "assumed": dataset.tokenizer == ESTIMATED,
            "examples": dataset.examples,
            "examples_counted": len(dataset.counted),
            "sampled": dataset.is_sampled,
            "tokens": dataset.tokens,
            "lengths": {
                **{f"p{percent}": dataset.percentile(percent) for percent in PERCENTILES},
                "max": dataset.longest,
            },
            "cuts": [asdict(cut) for cut in self.cuts],
            "epochs": [epoch.to_json() for epoch in self.epochs],
        }


def summarise_data(clusters: Sequence[ClusterPlan]) -> DataSummary | None:
    """Return the summary of the plan's dataset, or None if it has none."""
    epochs = [
        _epoch(planned, planned.request.dataset)
        for planned in clusters
        if planned.request.dataset and planned.ranked
    ]
    if not epochs:
        return None
    dataset = epochs[0].dataset
    planned_lengths = {epoch.cut.max_length for epoch in epochs if epoch.dataset == dataset}
    lengths = sorted(planned_lengths | _lengths_to_compare(dataset))
    # All the lengths beyond the longest example are alike.
    enough = min(length for length in lengths if length >= dataset.longest)
    lengths = [length for length in lengths if length <= enough or length in planned_lengths]
    return DataSummary(dataset=dataset, cuts=list(map(dataset.cut_at, lengths)), epochs=epochs)


def max_length_of(job: Job) -> int:
    """Return the length at which the job cuts what the file holds. For GRPO, that is prompts."""
    return job.prompt_len if job.task == "grpo" else job.seq_len


def _lengths_to_compare(dataset: DatasetLengths) -> set[int]:
    """Return powers of two around the length that holds nearly all, and one that holds all."""
    highest = 1 << (dataset.covering_length - 1).bit_length()
    powers = {highest * 2 >> halvings for halvings in range(MOST_CUTS_LISTED - 1)}
    lengths = {length for length in powers if length > dataset.percentile(10)}
    return lengths | {dataset.covering_length, round_length(dataset.longest)}


def _epoch(planned: ClusterPlan, dataset: DatasetLengths) -> Epoch:
    best = planned.ranked[0]
    job = best.problem.job
    tokens = epoch_tokens(dataset, job.task, job.seq_len)
    duration = replace(
        best, problem=replace(best.problem, job=replace(job, tokens=tokens))
    ).duration
    assert duration is not None, "the job has its tokens"
    padding_share = None
    if job.padded and not job.group_by_length:
        padding_share = dataset.padding_share(job.seq_len, best.recipe.micro_batch)
    steps = math.ceil(tokens / job.tokens_per_step)
    if job.padded:  # This is exact, and the tokens of a step are rounded.
        steps = math.ceil(dataset.examples / job.global_batch)
    return Epoch(
        planned=planned,
        dataset=dataset,
        tokens=tokens,
        steps=steps,
        duration=duration,
        padding_share=padding_share,
        speedups=_speedups(best),
    )


def _speedups(best: Estimate) -> dict[str, float]:
    job = best.problem.job
    if not job.padded:
        return {}

    def tokens_per_s(job: Job) -> float:
        return Estimate.of_recipe(replace(best.problem, job=job), best.recipe).tokens_per_s

    others = {}
    if job.task in ("lm", "mlm"):
        others["packing"] = replace(job, packing=True, group_by_length=False)
    # No order makes the two sequences of a pair alike.
    if not job.group_by_length and job.sequences_per_example == 1:
        others["group_by_length"] = replace(job, group_by_length=True)
    as_it_is = tokens_per_s(job)
    return {name: tokens_per_s(other) / as_it_is for name, other in others.items()}
