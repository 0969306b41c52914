"""Put the lengths of `job.dataset` into words."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.display.text.duration import time_and_interval
from autotune.display.text.lines import Line, under_heading
from autotune.display.text.section import Section, TextTable
from autotune.frameworks.vocabulary import settings_in_words
from autotune.planning.data_summary import PERCENTILES, DataSummary, Epoch
from autotune.planning.plan import Plan
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.dataset import (
    BYTES_PER_TOKEN,
    ESTIMATED,
    GRPO_COMPLETIONS_PER_PROMPT,
    MOST_CUT_SHARE,
    OUTLIER_RATIO,
    DatasetLengths,
    precise_share,
)
from autotune.schema.tasks import TaskName
from autotune.schema.units import counted, rounded

LEAST_SPEEDUP = 1.05  # that is worth a change
NOUNS: dict[TaskName, str] = {"dpo": "pair", "reward": "pair", "grpo": "prompt"}


def dataset_sections(plan: Plan) -> list[Section]:
    """Return the dataset's lengths and cuts, and then an epoch of each job that is compared."""
    summary = plan.dataset
    if summary is None:
        return []
    chosen = _advised_epoch(plan, summary)
    noun = NOUNS.get(summary.epochs[0].best.problem.job.task, "example")
    opening = [_file_sentence(summary.dataset, noun), _lengths_sentence(summary.dataset, noun)]
    table = _cuts_table(summary, noun)
    names = _names(summary.epochs)
    if len(summary.epochs) == 1:
        return [Section(title="Your data", opening=opening, table=table, lines=_lines(chosen))]

    place = next(place for place, epoch in enumerate(summary.epochs) if epoch is chosen)
    lines = [("With", names[place]), *_lines(chosen)]
    if plan.offers:  # Their own table has the time of each.
        return [Section(title="Your data", opening=opening, table=table, lines=lines)]
    return [
        Section(title="Your data", opening=opening, table=table),
        Section(
            title="One epoch",
            opening=["One epoch with each best recipe:"],
            table=_epochs_table(summary.epochs, names, place),
            lines=lines,
        ),
    ]


def _advised_epoch(plan: Plan, summary: DataSummary) -> Epoch:
    """Return the epoch of the offer to rent, or of the job or cluster that the plan advises."""
    advised = plan.offers.choice.entry if plan.offers else plan.recommended
    return next((epoch for epoch in summary.epochs if epoch.planned is advised), summary.epochs[0])


def _file_sentence(dataset: DatasetLengths, noun: str) -> str:
    is_approximate = dataset.is_sampled or dataset.tokenizer == ESTIMATED
    tokens = f"about {rounded(dataset.tokens)}" if is_approximate else f"{dataset.tokens:,}"
    name = Path(dataset.path).name
    if dataset.files > 1:
        name += f" ({dataset.files:,} files)"
    text = (
        f"{name} has {counted(dataset.examples, noun)} and {tokens} tokens, "
        f"read from {dataset.read_as}."
    )
    if dataset.tokenizer == ESTIMATED:
        text += f" The tokens are assumed, at {BYTES_PER_TOKEN} bytes each."
    elif dataset.tokenizer:
        text += f" The tokenizer is {dataset.tokenizer}."
    if dataset.is_sampled:
        text += (
            f" The figures are from an even sample of {len(dataset.counted):,}, "
            "which may have missed the longest."
        )
    return text


def _lengths_sentence(dataset: DatasetLengths, noun: str) -> str:
    median, *higher = PERCENTILES
    within = ", ".join(f"{percent}% within {dataset.percentile(percent):,}" for percent in higher)
    side = " on its longer side" if noun == "pair" else ""
    longest = "the longest in the sample" if dataset.is_sampled else "the longest"
    return (
        f"The median {noun} has {dataset.percentile(median):,} tokens{side}, with {within}, "
        f"and {longest} has {dataset.longest:,}."
    )


def _cuts_table(summary: DataSummary, noun: str) -> TextTable:
    planned = {epoch.cut for epoch in summary.epochs}
    rows = [
        (
            f"{cut.max_length:,}",
            precise_share(cut.examples_cut_share),
            precise_share(cut.tokens_lost_share),
            "planned" if cut in planned else "",
        )
        for cut in summary.cuts
    ]
    return TextTable(
        headers=("maximum length", f"{noun}s cut", "tokens lost", ""),
        rows=rows,
        text_columns=("",),
        best_row=summary.cuts.index(summary.epochs[0].cut) if len(planned) == 1 else None,
    )


def _epochs_table(epochs: Sequence[Epoch], names: Sequence[str], best_row: int) -> TextTable:
    rows = []
    for name, epoch in zip(names, epochs, strict=True):
        padding = "-" if epoch.padding_share is None else f"{epoch.padding_share:.0%}"
        cut = precise_share(epoch.cut.examples_cut_share)
        rows.append((name, *time_and_interval(epoch.duration), f"{epoch.steps:,}", cut, padding))
    return TextTable(
        headers=("job", "epoch", f"{INTERVAL:.0%} interval", "steps", "cut", "padding"),
        rows=rows,
        text_columns=("job",),
        best_row=best_row,
    )


def _names(epochs: Sequence[Epoch]) -> list[str]:
    """Return what sets each epoch apart: its cluster, its compared settings, or both."""
    has_one_cluster = len({epoch.planned.cluster.label for epoch in epochs}) == 1
    names = []
    for epoch in epochs:
        request = epoch.planned.request
        settings = settings_in_words(request.problem, dict(request.compared))
        cluster = "" if has_one_cluster and settings else request.problem.cluster.label
        names.append(", ".join(filter(None, [cluster, settings])))
    return names


def _lines(epoch: Epoch) -> list[Line]:
    noun = NOUNS.get(epoch.best.problem.job.task, "example")
    advice = [_length_advice(epoch, noun), *_other_length_advice(epoch, noun)]
    return [*_padding_lines(epoch), *_epoch_lines(epoch), *under_heading("Length", advice)]


def _padding_lines(epoch: Epoch) -> list[Line]:
    problem, micro_batch = epoch.best.problem, epoch.best.recipe.micro_batch
    if problem.job.packing:
        return [("Padding", "none is counted: packed rows are assumed to be full")]
    if not problem.job.padded:
        return []
    if epoch.padding_share is None:
        texts = ["none is counted: a batch's sequences are assumed to be of one length"]
    elif epoch.padding_share:
        texts = [f"{epoch.padding_share:.0%} of the tokens in micro-batches of {micro_batch}"]
    else:
        texts = [f"none, in micro-batches of {micro_batch}"]
    for name, speedup in epoch.speedups.items():
        if speedup >= LEAST_SPEEDUP:
            setting = settings_in_words(problem, {f"job.{name}": True})
            text = f"{setting} would make this recipe {speedup:.2f}x as fast"
            if name == "packing":
                examples = problem.job.seq_len / problem.job.padded.mean
                text += f", with {examples:.1f}x the examples in a step"
            texts.append(text)
    return under_heading("Padding", texts)


def _epoch_lines(epoch: Epoch) -> Iterator[Line]:
    job = epoch.best.problem.job
    time, interval = time_and_interval(epoch.duration)
    text = (
        f"{time} ({INTERVAL:.0%} interval {interval}), "
        f"for {counted(epoch.steps, 'step')} and {rounded(epoch.tokens)} tokens"
    )
    if job.task == "grpo":
        text += f", if each prompt gets {GRPO_COMPLETIONS_PER_PROMPT} completions of full length"
    text += ", with checkpoints but no start-up, compilation or evaluation"
    if job.tokens and job.tokens != epoch.tokens:
        text += f". job.tokens is {rounded(job.tokens / epoch.tokens)} epochs"
    yield "Epoch", text


def _length_advice(epoch: Epoch, noun: str) -> str:
    cut, problem = epoch.cut, epoch.best.problem
    share = precise_share(cut.examples_cut_share)
    if problem.job.task == "grpo":
        return f"train on prompts of up to {cut.max_length:,} tokens: {share} are longer"
    setting = settings_in_words(problem, {"job.seq_len": cut.max_length})
    if not (cut.examples_cut_share or epoch.dataset.is_sampled):
        return f"train with {setting}, which cuts nothing"
    text = f"train with {setting}, since memory is judged at that length. It cuts {share} of the "
    text += f"{noun}s"
    if problem.job.task == "reward":
        text += ", which TRL would drop"
    return text


def _other_length_advice(epoch: Epoch, noun: str) -> Iterator[str]:
    """Yield the settings that suit the data, if the job's length is far from it or is a guess."""
    job, covering = epoch.best.problem.job, epoch.dataset.covering_length
    cuts_much = job.seq_len < covering and epoch.cut.examples_cut_share > MOST_CUT_SHARE
    reason = ""
    if job.task == "grpo" and job.prompt_len != covering:
        seq_len = covering + job.seq_len - job.prompt_len
        settings = f"job.prompt_len={covering} job.seq_len={seq_len}"
    elif cuts_much:
        settings = f"job.seq_len={covering}"
    elif job.padded and job.seq_len > OUTLIER_RATIO * covering:
        settings = f"job.seq_len={covering}"
        reason = f"few {noun}s need so much memory: "
    else:
        return
    whole = precise_share(1 - epoch.dataset.cut_at(covering).examples_cut_share)
    yield f"{reason}a plan with {settings} would keep {whole} whole"
