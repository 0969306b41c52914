"""What the technique of a plug-in says of a batch of recipes, and which matrices it changes."""

from collections import Counter

from autotune.priors.layouts import Layouts
from autotune.schema.plugin import Description
from autotune.schema.technique_cost import Cost
from autotune.schema.technique_passes import changed_passes
from autotune.workload.kernels import Matmuls
from autotune.workload.matrices import Matrix
from autotune.workload.passes import Pass

PLAIN = Cost()


def technique_of(layouts: Layouts) -> Description | None:
    """Return the technique that the recipes name. They must all name the same, or none."""
    (name,) = layouts.recipes.values_of("technique")
    return None if name is None else layouts.problem.technique(str(name))


def cost_of(technique: Description | None) -> Cost:
    """Return the technique's cost, or that of plain training."""
    return PLAIN if technique is None else technique.cost


def changed_matrices(technique: Description | None, kernel: Matmuls) -> dict[str, Matrix]:
    """Return those of a kernel's matrices that the technique changes."""
    if technique is None or kernel.paths is not None:  # it changes no router or routed expert
        return {}
    return {path: matrix for path, matrix in kernel.matrices.items() if technique.changes(path)}


def changed_shares(technique: Description | None, kernel: Matmuls) -> list[float]:
    """Return the share that the technique changes of each matrix that `fused` gives."""
    changed = changed_matrices(technique, kernel)
    outputs: Counter[str] = Counter()
    changed_outputs: Counter[str] = Counter()
    for path, matrix in kernel.matrices.items():
        outputs[matrix.fused_as or path] += matrix.outputs
        if path in changed:
            changed_outputs[matrix.fused_as or path] += matrix.outputs
    return [changed_outputs[name] / max(1, count) for name, count in outputs.items()]


def weight_share(technique: Description | None, path: str) -> float:
    """Return the parameters of the matrix at this path, as a share of the plain matrix's."""
    return technique.cost.weight_share if technique and technique.changes(path) else 1.0


def passes_of(layouts: Layouts) -> tuple[Pass, ...]:
    """Return the passes that each micro-batch makes: the job's, as the technique changes them."""
    return changed_passes(layouts.problem.workload, cost_of(technique_of(layouts)))
