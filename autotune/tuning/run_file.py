"""Write the run file that the built-in trainer takes under torchrun."""

from pathlib import Path

from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.request import Request
from autotune.schema.run import Run
from autotune.storage.files import write_json
from autotune.tuning.train import choose_run


def write_run_file(request: Request, path: Path, observer: Observer) -> Run:
    """Write the run that `train` would choose, and return it."""
    if request.problem.trials_in_transformers:
        raise BadInput(
            "--write makes a run file for the built-in trainer, not for "
            f"framework={request.problem.framework.name}. `autotune export` writes its launch."
        )
    chosen, _ = choose_run(request, observer)
    write_json(path, chosen.to_json())
    observer.status(f"Wrote {chosen.recipe.label} to {path}.")
    if chosen.naming_words:
        flag = " ".join(chosen.naming_words)
        observer.note(f"It holds the plug-in's code, which the trainer runs if you add {flag}.")
    return chosen
