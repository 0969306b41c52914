"""Answer the question on stdin. Each line of stdout is JSON: progress, and then the answer."""

import gc
import json
import os
import sys
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

from autotune.inputs.datasets.question import Question
from autotune.schema.errors import BadInput


def _import_without_torch() -> None:
    """Import the libraries while torch seems absent. They would take seconds to import it."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    import_module("datasets")
    import_module("transformers")
    del sys.modules["torch"]


def main() -> None:
    """Count the dataset's tokens, and print the answer or the reason why there is none."""
    question = Question(**json.load(sys.stdin))
    gc.disable()  # A third of the imports' time would go to collecting.
    if not question.trust_remote_code:
        _import_without_torch()
    from autotune.inputs.datasets.counting import count_tokens

    gc.freeze()
    gc.enable()
    gc.set_threshold(100_000)
    stdout = sys.stdout

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=stdout, flush=True)

    try:
        with redirect_stdout(sys.stderr):  # A tokenizer's own code may print.
            send(count_tokens(question, lambda *state: send({"progress": state})))
    except BadInput as error:
        send({"refusal": str(error)})


if __name__ == "__main__":
    main()
    os._exit(0)  # The answer is flushed, and unloading the libraries is slow.
