"""Make up run tables for tests."""

import csv
import io

from autotune.priors.predict import predict
from autotune.schema.units import GIB
from autotune.search.space import legal_space
from support.requests import request_of

PROBLEM = "model=llama3-8b cluster=h100 cluster.devices=16 framework=megatron job.global_batch=64"
AXES = (
    "recipe.tp=1,2,4,8 recipe.pp=1,2 recipe.micro_batch=1,2,4 recipe.recompute=none,full "
    "parallelism=none"
)


def as_csv(*rows, **dialect):
    """Return the text of a table that has every column of any of the rows."""
    text = io.StringIO()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.DictWriter(text, columns, **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def rows_of(words="", *, slowdown=lambda recipe: 1, bloat=1, **cells):
    """Return a row for each legal recipe, as if it had run this much slower and larger."""
    request = request_of(f"{PROBLEM} {AXES} {words}")
    problem = request.problem
    recipes = list(legal_space(problem, request.axes).recipes)
    rows = []
    for recipe, prediction in predict(problem, recipes).items():
        peak_gib = bloat * prediction.peak_bytes / GIB
        figures = {
            "step_time_s": slowdown(recipe) * prediction.step_time_s,
            "peak_reserved_gib": peak_gib,
        }
        rows.append(
            {
                "framework": problem.framework.name,
                **vars(problem.model),
                "seq_len": problem.job.seq_len,
                "global_batch": problem.job.global_batch,
                "device": problem.cluster.device,
                "devices": problem.cluster.devices,
                **vars(recipe),
                **({"status": "ok", **figures} if peak_gib < 76 else {"status": "oom"}),
                **cells,
            }
        )
    return rows
