"""Show where one recipe's memory and time go, and which sizing rules it breaks.

A recipe field that is not named has the framework's default value.

examples:
  autotune explain model=llama3-8b cluster=h100 cluster.devices=8 recipe.zero=3 recipe.micro_batch=2
  autotune explain sweeps/mine                     that sweep's winner
  autotune explain sweeps/mine search.history=sweeps/mine     corrected by its trials
"""

import argparse

from autotune.cli.arguments import add_json, add_overrides
from autotune.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.display.terminal.console import print_notes
    from autotune.display.terminal.estimates import notes_on_estimate
    from autotune.display.terminal.explain import print_explanation
    from autotune.inputs.config.request import load_request
    from autotune.planning.explain import explain

    request = load_request(
        arguments.overrides, config_dir=arguments.config_dir, one_recipe=True, reads_text=False
    )
    explanation = explain(request)
    print_notes(notes_on_estimate(request, explanation.estimate, explanation.notes))
    if arguments.json:
        print_json(explanation.to_json())
    else:
        print_explanation(explanation)
    return 0
