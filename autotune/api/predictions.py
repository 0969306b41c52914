"""These commands need no hardware: they answer from the prior, or from a table of runs."""

from pathlib import Path

from autotune.api.settings import AnyPath, Settings, optional_path, words_alone, words_and_command
from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.config.request import load_request
from autotune.inputs.config.search import load_history_setting, load_replay_settings
from autotune.planning import export as exporting
from autotune.planning import plan as planning
from autotune.planning import shape as shaping
from autotune.planning.explain import Explanation, explain_settings
from autotune.planning.export import Exported
from autotune.planning.plan import Plan
from autotune.planning.predict_table import PredictedTable, predict_table
from autotune.planning.replay_results import Replays
from autotune.planning.shape import Shapes
from autotune.schema.observer import Observer


def plan(*settings: Settings, config_dir: AnyPath | None = None, **named: object) -> Plan:
    """Rank recipes by the prior alone. Raise BadInput or NothingFits if there is none to rank.

    >>> found = plan("cluster.devices=8", {"recipe.zero": [2, 3]}, model="gpt2", cluster="h100")
    >>> found.answers[0].recipe
    """
    words, command = words_and_command(settings, named)
    return planning.plan(load_plan_requests(words, command, optional_path(config_dir)))


def explain(
    *settings: Settings,
    config_dir: AnyPath | None = None,
    log: AnyPath | None = None,
    **named: object,
) -> Explanation:
    """Return where one recipe's memory and time go. `log` is the file of a crash's output.

    >>> explain("cluster=h100", "--", "trl", "sft", "--config", "sft.yaml", log="train.log")
    """
    words, command = words_and_command(settings, named)
    return explain_settings(words, command, optional_path(config_dir), optional_path(log))


def shape(*settings: Settings, config_dir: AnyPath | None = None, **named: object) -> Shapes:
    """Return the model shapes of about the same size that train faster on this hardware.

    >>> shape(model="gpt3-2.7b", cluster="a100-80gb").faster[0].changes
    """
    words = words_alone(settings, named)
    request = load_request(words, config_dir=optional_path(config_dir), model_axes=False)
    return shaping.shape(request)


def predict(
    table: AnyPath, *settings: Settings, config_dir: AnyPath | None = None, **named: object
) -> PredictedTable:
    """Predict each row of a run table. The only setting is `search.history`.

    >>> predict("runs.csv", "search.history=ours.csv").rows[0].tokens_per_s_per_device
    """
    history = load_history_setting(words_alone(settings, named), optional_path(config_dir))
    return predict_table(Path(table), optional_path(config_dir), history)


def replay(
    table: AnyPath,
    *settings: Settings,
    config_dir: AnyPath | None = None,
    observer: Observer | None = None,
    **named: object,
) -> Replays:
    """Run the search on each group of a run table. The settings are those of `search`.

    >>> replay("runs.csv", search={"trials": 20}).groups[0].regrets()
    """
    from autotune.planning.replay import replay  # here, since a plan has no use for Optuna

    search = load_replay_settings(words_alone(settings, named), optional_path(config_dir))
    return Replays(replay(Path(table), search, observer, optional_path(config_dir)))


def export(
    *settings: Settings, config_dir: AnyPath | None = None, to: str | None = None, **named: object
) -> Exported:
    """Write a sweep's winner, or a plan's best recipe, as the config of the framework `to`.

    >>> export("sweeps/mine", to="megatron").out
    """
    words, folder = words_alone(settings, named), optional_path(config_dir)
    request = load_request(words, config_dir=folder, one_recipe=True, reads_text=False)
    return exporting.export(request, to)
