"""An export writes only the hyperparameters that the user stated, since ours would replace theirs.

Each framework has a table of its own keys, by the name of the job's setting.
"""

from collections.abc import Mapping

from autotune.schema.job import Job

WORDS = {
    "learning_rate": "learning rate",
    "adam_eps": "Adam's epsilon",
    "grad_clip": "clipping",
    "seed": "seed",
}


def stated_values(
    job: Job, keys: Mapping[str, str], no_clipping: object = 0.0
) -> dict[str, object]:
    """Return the stated settings under a framework's keys. `no_clipping` is its word for null."""
    values = {key: getattr(job, name) for name, key in keys.items() if job.states(name)}
    return {key: no_clipping if value is None else value for key, value in values.items()}


def left_to_the_user(job: Job, *, writes_dropout: bool = False) -> str:
    """Return the sentence that lists what the export does not set."""
    unstated = [words for name, words in WORDS.items() if not job.states(name)]
    dropout = [] if writes_dropout else ["dropout"]
    settings = ["data", "tokenizer", *unstated, "betas", "weight decay", *dropout, "schedule"]
    return f"Keep or set your own {', '.join(settings)} and checkpoints."
