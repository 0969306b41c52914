"""Export a run to the built-in trainer, which torchrun starts without Ray."""

from autotune.frameworks.launch import Launch, as_json, beside_the_script, torchrun
from autotune.schema.environment import allocator_default
from autotune.schema.run import Run

RUN_FILE = "run.json"


def export(run: Run) -> Launch:
    """Return the launch, whose one file is the run itself."""
    warnings = []
    name = run.recipe.technique
    if name is not None and run.problem.plugin(name).record:
        warnings.append(
            f"It runs the stored sweep's copy of the plug-in {name}. If the sweep is not yours, "
            f"first read that code, under the key plugin in {RUN_FILE}."
        )
    return Launch(
        command=[
            *torchrun(run.problem.cluster),
            ["-m", "autotune.trainers", beside_the_script(RUN_FILE), *run.naming_words],
        ],
        example="--steps 100",
        files={RUN_FILE: as_json(run.to_json())},
        config=RUN_FILE,
        environment=allocator_default(run.problem.cluster.platform, {}),
        warnings=warnings,
    )
