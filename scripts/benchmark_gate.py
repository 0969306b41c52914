"""Print the quality gate's figures for every lossy choice, and for a crude format.

    .venv/bin/python scripts/benchmark_gate.py [--only WORD] [OVERRIDE ...]

Exits with 1 unless the gate tells the good formats from the bad.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

from benchmark_common import new_parser, print_header, print_row

from autotune.display.text.numerics import gate_cells
from autotune.inputs.config.baseline import stated_recipe
from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.gate import GateResult
from autotune.schema.lossy_choices import choice_label
from autotune.schema.observer import Observer
from autotune.schema.run import Event, Rank, Run
from autotune.tuning.quality_gate import Gate
from autotune.tuning.runners.ray.start import warm_pool

DEFAULTS = "model=llama3-8b cluster=cpu job.seq_len=1024 trainer.emulate=true"
CHOICES = [
    *(
        {"precision": "fp8", "scaling": scaling}
        for scaling in ("tensorwise", "rowwise", "blockwise")
    ),
    *(
        {"precision": name, "scaling": scaling}
        for name in ("mxfp8", "mxfp4")
        for scaling in (None, "floor")
    ),
    {"precision": "nvfp4"},
    {"precision": "nvfp4", "bf16_last_layers": 8},
    {"precision": "bf16", "master_weights": False},
    {"precision": "bf16", "optimizer": "adamw8bit"},
    {"precision": "bf16", "zero": 3, "collective_dtype": "int8"},
    {"precision": "fp32", "token_rounding": True, "micro_batch": 8},
]
CRUDE = "crude: 4 bits, one scale a tensor"
FIGURES = ("Loss", "Over fp32", "fp32's spread", "Allowed", "Gradient angle", "SNR", "Clipped")


def learn_crudely(run: Run, rank: Rank) -> Iterator[Event]:
    """Run the gate's trainer with mxfp4 stripped of blocks, stochastic rounding and Hadamard."""
    from autotune.trainers.gate import learn
    from autotune.trainers.precision.casts import E2M1, Cast
    from autotune.trainers.precision.schemes import SCHEMES, Scheme

    cast = Cast(E2M1, (None, None))
    with mock.patch.dict(SCHEMES, mxfp4=Scheme(cast, cast, cast, 32)):
        yield from learn(run, rank)


def tells_formats_apart(results: dict[str, GateResult]) -> bool:
    """Return whether MXFP8 passes, the crude format does not, and the floor rule's harm shows."""
    rounded_up = results["mxfp8"].numbers
    rounded_down = results["mxfp8-floor"].numbers
    return (
        results["mxfp8"].verdict == "passed"
        and results[CRUDE].verdict == "rejected"
        and rounded_down["clipped_share"] > rounded_up["clipped_share"]
        and rounded_down["snr_db"] < rounded_up["snr_db"]
    )


def main() -> int:
    """Print the table, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("--only", default="", help="the choices with this in their name")
    parser.add_argument("overrides", nargs="*", help=f"of {DEFAULTS}")
    arguments = parser.parse_args()

    settings = dict(word.split("=", 1) for word in [*DEFAULTS.split(), *arguments.overrides])
    request = load_request([f"{key}={value}" for key, value in settings.items()])
    crude = replace(request, gate=replace(request.gate, entry="benchmark_gate.learn_crudely"))
    # The workers import that entry from this folder.
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.absolute())
    real_gate = Gate(request, [], Observer())
    runs = [(real_gate, fields) for fields in CHOICES]
    runs.append((Gate(crude, [], Observer()), {"precision": "mxfp4"}))

    print_header("Choice", *FIGURES, "Verdict")
    model = request.problem.model
    results = {}
    with warm_pool(request, worker_groups=1) as pool:
        for gate, fields in runs:
            try:
                recipe = stated_recipe(fields, request.problem, {})
            except BadInput:  # such as token rounding for a dense model
                continue
            label = choice_label(recipe) if gate is real_gate else CRUDE
            if arguments.only not in label:
                continue
            failure = gate.run(model, recipe, pool)
            result = gate.result_for(model, recipe)
            assert result is not None, failure
            results[label] = result
            print_row(label, *gate_cells(result), result.verdict)
    return 0 if arguments.only or tells_formats_apart(results) else 1


if __name__ == "__main__":
    sys.exit(main())
