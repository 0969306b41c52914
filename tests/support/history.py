"""Read `search.history` as a command does."""

from autotune.inputs.config.request import load_request
from autotune.inputs.history.records import Subject
from autotune.storage.history.read import read_history


def history_of(entry, words, own=None):
    """Return the runs in the entry and all the notes, for the command with these settings."""
    request = load_request([*words.split(), f"search.history={entry}"])
    subject = Subject.of(request.problem, request.baseline)
    notes = []
    return read_history(request.search.history, subject, own, notes.append), " ".join(notes)


def step_s_of(row):
    return row.problem.step_time_s(row.tokens_per_s_per_device)


def files_in(folder):
    """Return what is in a folder: each file's bytes, and None for each folder."""
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}
