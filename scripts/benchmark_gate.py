"""The quality gate's figures for every lossy choice, and for a crude format. It fails unless the gate tells them apart.

.venv/bin/python scripts/benchmark_gate.py [--only WORD] [OVERRIDE ...]
"""

import argparse
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

from autotune.display.text.numerics import gate_cells
from autotune.inputs.config.baseline import stated_recipe
from autotune.inputs.config.request import load_request
from autotune.schema.errors import BadInput
from autotune.schema.gate import GateResult, choice_label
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
    {"precision": "fp32", "token_rounding": True, "micro_batch": 8},
]
CRUDE = "crude: 4 bits, one scale a tensor"


def learn_crudely(run: Run, rank: Rank) -> Iterator[Event]:
    """The gate's trainer, in which mxfp4 has lost its blocks, its stochastic rounding and its Hadamard transform."""
    from autotune.trainers.gate import learn
    from autotune.trainers.precision.casts import E2M1, Cast
    from autotune.trainers.precision.schemes import SCHEMES, Scheme

    cast = Cast(E2M1, (None, None))
    with mock.patch.dict(SCHEMES, mxfp4=Scheme(cast, cast, cast, 32)):
        yield from learn(run, rank)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the choices with this in their name")
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    words = dict(word.split("=", 1) for word in [*DEFAULTS.split(), *arguments.overrides])
    request = load_request([f"{key}={value}" for key, value in words.items()])
    crude = replace(request, gate=replace(request.gate, entry="benchmark_gate.learn_crudely"))
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.absolute())  # for the workers to find that
    model, gate, results = (
        request.problem.model,
        Gate(request, [], Observer()),
        dict[str, GateResult](),
    )
    runs = [
        *((gate, fields) for fields in CHOICES),
        (Gate(crude, [], Observer()), {"precision": "mxfp4"}),
    ]

    print(
        "| Choice | Loss | Over fp32 | fp32's spread | Allowed | Gradient angle | SNR | Clipped | Verdict |"
    )
    print(f"|---{'|---:' * 7}|---|")
    with warm_pool(request, worker_groups=1) as pool:
        for its_gate, fields in runs:
            try:
                recipe = stated_recipe(fields, request.problem, {})
            except BadInput:
                continue
            if arguments.only in (label := choice_label(recipe) if its_gate is gate else CRUDE):
                failure, result = (
                    its_gate.run(model, recipe, pool),
                    its_gate.result_for(model, recipe),
                )
                assert result is not None, failure
                results[label] = result
                print(
                    f"| {label} | {' | '.join(gate_cells(result))} | {result.verdict} |", flush=True
                )
    if arguments.only:
        return 0
    up, floor = results["mxfp8"].numbers, results["mxfp8-floor"].numbers
    shows = floor["clipped_share"] > up["clipped_share"] and floor["snr_db"] < up["snr_db"]
    return int(
        not (
            results["mxfp8"].verdict == "passed" and results[CRUDE].verdict == "rejected" and shows
        )
    )


if __name__ == "__main__":
    sys.exit(main())
