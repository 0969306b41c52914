"""A question says which files to count and how. The driver sends it to the counting process."""

from dataclasses import dataclass

from autotune.schema.dataset import BYTES_PER_TOKEN, ESTIMATED
from autotune.schema.tasks import TaskName

NAME_A_TOKENIZER = (
    "Add job.tokenizer= with the folder or hub id of the model's tokenizer, or "
    f"job.tokenizer={ESTIMATED} to assume {BYTES_PER_TOKEN} bytes a token"
)


@dataclass(frozen=True, kw_only=True)
class Question:
    """A question holds all that decides its answer, so it is also the key of the cache."""

    files: tuple[str, ...]
    task: TaskName
    columns: tuple[str, ...] = ()
    """The columns that the user named."""
    tokenizer: str | None = None
    """A folder, a hub id or `ESTIMATED`. If there is none, `why_no_tokenizer` says why."""
    why_no_tokenizer: str = "no tokenizer is named"
    revision: str | None = None
    """The commit of a tokenizer on the hub."""
    trust_remote_code: bool = False
    file_stamps: tuple[str, ...] = ()
    """What changes whenever the dataset, or a tokenizer's folder, does."""
