"""An export asks for the package of the attention kernel that its recipe names."""

from autotune.schema.attention_kernels import package_of
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe


def kernel_installation(problem: Problem, recipe: Recipe) -> list[str]:
    """Return the sentence that asks for the kernel's package, if the framework needs one."""
    package = package_of(recipe.attention_kernel, problem.framework)
    if package is None:
        return []
    return [
        f"Install {package.name} for recipe.attention_kernel={recipe.attention_kernel}, "
        f"with {package.how_to_install}."
    ]
