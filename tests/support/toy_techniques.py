"""These toy plug-ins have only what the tuner reads of a technique, with trainers to match."""

from dataclasses import replace

from autotune.schema.run import Probe, Step
from support.trainers import made_up_steps

TOYS = {
    "exact": "lossy = False",
    "rough": "lossy = True",
    "crude": "lossy = True",
    "pretend": "lossy = True\n    def is_emulated(self, problem): return True",
    "picky": "lossy = True\n    def is_emulated(self, problem): "
    "return problem.cluster.device != 'h100'",
    "dawdle": "lossy = False\n    needs_more_steps = True",
    "narrow": "lossy = False\n    needs = {'optimizer': ('adamw',), 'offload': ('none',), "
    "'master_weights': (True,), 'precision': ('bf16',), 'optimizer_in_backward': (False,)}",
}
SPEED_UPS = {None: 1, "exact": 2, "rough": 3, "crude": 20, "pretend": 30, "dawdle": 40}


def write_toys(folder):
    """Write the plug-ins, each of which claims that its matmuls take almost no time."""
    for name, body in TOYS.items():
        (folder / f"{name}.py").write_text(
            "from autotune.schema.technique import Cost, Technique\n"
            "class Toy(Technique):\n"
            f"    name = {name!r}\n"
            "    matrices = ('mlp.*',)\n"
            "    def cost(self, problem): return Cost(forward_share=0.1)\n"
            f"    {body}\n"
        )
    return ["--config-dir", str(folder)]


def faster_by_technique(run, rank):
    for event in made_up_steps(run, rank):
        if isinstance(event, Step):
            event = replace(event, time_s=event.time_s / SPEED_UPS[run.recipe.technique])
        yield event


def gate_of_toys(run, rank):
    """Make up a gate run in which `crude` learns badly, and `pretend` has no gradient to probe."""
    if run.recipe.technique != "pretend":
        yield Probe(step=1, angle_degrees=3, noise_to_signal=0.01, clipped_share=0)
    loss = 1 + 0.01 * run.problem.job.seed + (0.5 if run.recipe.technique == "crude" else 0)
    for event in made_up_steps(run, rank):
        yield replace(event, loss=loss + 1 / event.number) if isinstance(event, Step) else event
