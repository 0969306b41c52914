"""These helpers read and edit a Megatron-LM or torchtitan command, as a sweep of it would."""

import random
import shlex
from pathlib import Path

from autotune.frameworks.legality import adjusted, legal_values
from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.commands.stacks import edited, unrun_stack
from autotune.inputs.commands.words import parse_command
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from autotune.tuning.runners.attached.trial_command import runnable

TORCHRUN = "torchrun --nnodes 2 --nproc_per_node 8"
LLAMA_FLAGS = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 "
    "--group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm "
    "--position-embedding-type rope --max-position-embeddings 4096 --disable-bias-linear "
    "--untie-embeddings-and-output-weights --vocab-size 128256 --tokenizer-type NullTokenizer "
    "--attention-dropout 0.0 --hidden-dropout 0.0 --mock-data --seq-length 4096 --bf16 "
    "--lr 2e-5 --lr-decay-style cosine --train-iters 1000 --seed 7"
)


class Tuning:
    """This holds a command with its stack and its request."""

    def __init__(self, command, settings=""):
        words = shlex.split(command)
        self.stack = unrun_stack(parse_command(words))
        [self.request] = load_plan_requests(["cluster=h100", *settings.split()], words, None)
        self.problem, self.baseline = self.request.problem, self.request.baseline
        self.notes = " ".join(self.request.notes)

    def draft(self, recipe=None, **changes):
        """Return the command for a recipe, or for the baseline with these changes."""
        recipe = recipe or adjusted(self.problem, self.baseline, changes)
        return edited(self.stack, Path("copies").absolute(), self.problem, self.baseline, recipe)

    def edits(self, **changes):
        return {edit.key: (edit.old, edit.new) for edit in self.draft(**changes).edits}

    def trial(self, recipe=None):
        draft = self.draft(recipe)
        self.stack.isolate(draft, Path("/scratch"))
        return draft

    def drawn(self, count):
        """Return random recipes of those that the sweep's axes allow."""
        generator, recipes = random.Random(0), []
        for _ in range(100 * count):
            values = {}
            for field in RECIPE_FIELDS:
                legal = legal_values(self.problem, field, values, limited=True)
                axis = self.request.axes[field]
                searched = (legal.searched or legal.values)[:4]
                wanted = searched if axis is None else axis or [self.baseline.values[field]]
                if not (choices := list(filter(legal.allows, wanted))):
                    break
                value = generator.choice(choices)
                values[field] = None if value == legal.null_means else value
            else:
                recipes.append(Recipe(**values))
            if len(recipes) == count:
                return recipes
        raise AssertionError("The axes allow too few recipes.")


def launch_of(draft):
    """Return a draft as `support.exports.run_parser` takes it."""
    command = runnable(draft)
    return {"argv": command.words, "env": {"PYTHONPATH": "", **command.environment}}
