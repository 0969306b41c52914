"""Load a `Request` from the words of a command line."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.inputs.config.assemble import assemble_request
from autotune.inputs.config.axes import AUTO, as_list
from autotune.inputs.config.baseline import BEST_CONFIG
from autotune.inputs.config.comparisons import compared_requests
from autotune.inputs.config.compose import Composed
from autotune.inputs.config.demo import compose_with_demo
from autotune.inputs.config.error_locations import locating_errors
from autotune.inputs.config.largest import with_open_size
from autotune.inputs.config.offer_requests import (
    PRICES_KEY,
    asked_price_list,
    requests_on_offers,
)
from autotune.inputs.config.overrides import Overrides, parse_overrides
from autotune.inputs.config.presets import Presets, find_presets
from autotune.inputs.config.unsized import (
    DEVICES_KEY,
    ONLY_FOR_PLANS,
    asks_for_fewest,
    unsized_request,
)
from autotune.inputs.files import exists, user_path
from autotune.inputs.machine.local import FindRayNode, NodeFinder
from autotune.schema.errors import BadInput
from autotune.schema.offers import Offer, PriceList
from autotune.schema.request import Request
from autotune.schema.sweep_files import CONFIG


def load_request(
    words: Sequence[str],
    *,
    config_dir: Path | None = None,
    one_recipe: bool = False,
    model_axes: bool = True,
    cached_rates: bool = True,
    reads_text: bool = True,
    for_sweep: bool = False,
    trains: bool = False,
    former_profiles: bool = False,
    find_ray_node: FindRayNode | None = None,
) -> Request:
    """Return the request that the words describe, or raise BadInput.

    Args:
        words: KEY=VALUE overrides. The first may instead be a saved config or a sweep's folder.
        config_dir: A folder of the user's own presets and plug-ins.
        one_recipe: Refuse a list of values, and let a sweep's folder stand for its winner.
        model_axes: Allow lists of values in `model.*`, and cases.
        cached_rates: Pass False if the rates are about to be measured. cluster=local then has the
            catalogue's rates, and another device need not state any.
        reads_text: Pass False if nothing will be trained. `job.data` then need not exist.
        for_sweep: Let cluster=cpu alone stand for the CPU demo.
        trains: Load the plug-ins of a stored sweep, whose records otherwise stand for them.
        former_profiles: Let a framework's name mean what it did in the first release.
        find_ray_node: Lets cluster=local stand for a node of the Ray cluster, if this machine has
            no GPU.
    """
    presets = find_presets(config_dir)
    overrides = _parse(words, presets, BEST_CONFIG if one_recipe else CONFIG)
    overrides.former_profiles, overrides.trains = former_profiles, trains
    if one_recipe:
        _check_one_recipe(overrides)
    request = request_from(
        overrides,
        presets,
        config_dir,
        NodeFinder(find_ray_node),
        cached_rates=cached_rates,
        reads_text=reads_text,
        for_sweep=for_sweep,
    )
    if one_recipe or not model_axes:
        _check_one_model(request)
    return request


def request_from(
    overrides: Overrides,
    presets: Presets,
    config_dir: Path | None,
    node_finder: NodeFinder,
    *,
    cached_rates: bool = True,
    reads_text: bool = True,
    for_sweep: bool = False,
) -> Request:
    """Return the request for overrides that are already parsed. `load_request` has the options."""
    if any(map(asks_for_fewest, as_list(overrides.values.get(DEVICES_KEY, AUTO)))):
        raise BadInput(ONLY_FOR_PLANS)
    if prices := overrides.values.get(PRICES_KEY):
        raise BadInput(
            f"{PRICES_KEY}={prices} is a question for `autotune plan`, and this command takes one "
            "cluster. Run `autotune plan` with the same settings, and give the cluster= that it "
            "finds."
        )
    with locating_errors(overrides):
        composed = compose_with_demo(
            overrides, presets, config_dir, node_finder, for_sweep=for_sweep
        )
        return assemble_request(
            composed, presets, node_finder, cached_rates=cached_rates, reads_text=reads_text
        )


def load_requests(words: Sequence[str], *, config_dir: Path | None = None) -> list[Request]:
    """Return a request for each cluster that the lists in `cluster=` and `cluster.devices=` give.

    All have the same job, so that they compare. A cluster that is not valid is left out, with a
    note in the first request. `cluster.devices=min` gives an `UnsizedRequest`, whose job may yet
    change with its size. With `plan.prices`, the clusters are the rows of that table.
    """
    presets = find_presets(config_dir)
    return requests_from(_parse(words, presets, CONFIG), presets, config_dir)


def requests_from(overrides: Overrides, presets: Presets, config_dir: Path | None) -> list[Request]:
    """Do what `load_requests` does, for overrides that are already parsed."""
    price_list = asked_price_list(overrides, presets, config_dir)
    if price_list:
        load = partial(_requests_on_offers, prices=price_list)
    else:
        load = partial(_requests_on_clusters)
    return compared_requests(overrides, partial(load, presets=presets, config_dir=config_dir))


def _requests_on_offers(
    overrides: Overrides, presets: Presets, config_dir: Path | None, prices: PriceList
) -> list[Request]:
    node_finder = NodeFinder()

    def sized_request(composed: Composed, devices: int, offer: Offer, table: PriceList) -> Request:
        request = _sized_request(
            overrides, composed, presets, node_finder, devices, offer=offer, price_list=table
        )
        _check_one_model(request)
        return request

    return requests_on_offers(prices, overrides, presets, config_dir, sized_request)


def _requests_on_clusters(
    overrides: Overrides, presets: Presets, config_dir: Path | None
) -> list[Request]:
    sizes = as_list(overrides.values.pop("cluster.devices", AUTO))
    if not sizes:
        raise BadInput("cluster.devices has no values.")

    node_finder = NodeFinder()
    requests: list[Request] = []
    errors = {}
    for name, one_cluster in _split_by_cluster(overrides).items():
        with locating_errors(one_cluster):
            composed = compose_with_demo(one_cluster, presets, config_dir, node_finder)
        sized = partial(_sized_request, one_cluster, composed, presets, node_finder)
        for devices in sizes:
            try:
                if asks_for_fewest(devices):
                    has_own_batch = composed.config["job"]["global_batch"] != AUTO
                    requests.append(unsized_request(sized, has_own_batch=has_own_batch))
                else:
                    requests.append(sized(devices))
            except BadInput as error:
                label = name if devices == AUTO else f"{devices} x {name or 'local'}"
                errors[label] = error
    if not requests:
        raise next(iter(errors.values()))

    left_out = tuple(f"Left out: {label}. {error}" for label, error in errors.items())
    requests[0] = replace(requests[0], notes=requests[0].notes + left_out)
    for request in requests:
        _check_one_model(request)
    return _with_the_largest_job(requests)


def _parse(words: Sequence[str], presets: Presets, file_in_folder: str) -> Overrides:
    """Parse the words. If the first is a sweep's folder, it stands for `file_in_folder`."""
    if not words or not words[0] or not exists(Path(words[0])):
        return parse_overrides(words, presets)
    path = Path(words[0])
    if not path.is_dir():
        return parse_overrides(words[1:], presets, saved=path)
    if (path / CONFIG).exists() and not (path / file_in_folder).exists():
        raise BadInput(
            f"The sweep in {path} has no winner yet. `autotune sweep {path}` resumes it."
        )
    return parse_overrides([f"out={path}", *words[1:]], presets, saved=path / file_in_folder)


def _split_by_cluster(overrides: Overrides) -> dict[str, Overrides]:
    """Return the overrides for each name in `cluster=`, which may list several."""
    choice = overrides.groups.get("cluster", "")
    if not choice:
        return {"": overrides}
    # A file's name may have a comma in it.
    names = [choice] if exists(user_path(choice)) else choice.split(",")
    return {
        name: replace(overrides, groups=overrides.groups | {"cluster": name.strip()})
        for name in names
    }


def _sized_request(
    overrides: Overrides,
    composed: Composed,
    presets: Presets,
    finder: NodeFinder,
    devices: Any,
    *,
    offer: Offer | None = None,
    price_list: PriceList | None = None,
) -> Request:
    sized_overrides, sized_config = _with_devices(overrides, composed, devices)
    marks = {
        "compared": tuple(overrides.compared.items()),
        "offer": offer,
        "price_list": price_list,
    }
    # A plan for `max` keeps this function, and a closure could not be pickled.
    return with_open_size(
        sized_config, partial(_assembled, sized_overrides, presets, finder, marks)
    )


def _assembled(
    overrides: Overrides,
    presets: Presets,
    finder: NodeFinder,
    marks: dict[str, Any],
    config: Composed,
) -> Request:
    with locating_errors(overrides):
        return replace(assemble_request(config, presets, finder), **marks)


def _with_devices(
    overrides: Overrides, composed: Composed, devices: Any
) -> tuple[Overrides, Composed]:
    """Return both with `cluster.devices` set. This saves composing again, which is slow."""
    if devices == AUTO:
        return overrides, composed
    cluster = composed.config["cluster"] | {"devices": devices}
    return (
        replace(overrides, values=overrides.values | {"cluster.devices": devices}),
        replace(composed, config=composed.config | {"cluster": cluster}),
    )


def _with_the_largest_job(requests: list[Request]) -> list[Request]:
    jobs = [request.problem.job for request in requests]
    largest = max(jobs, key=lambda job: job.tokens_per_step)
    return [replace(request, problem=replace(request.problem, job=largest)) for request in requests]


def _check_one_recipe(overrides: Overrides) -> None:
    for key, value in overrides.values.items():
        if key.startswith("recipe.") and len(as_list(value)) > 1:
            raise BadInput(
                f"{key} has several values, and this command takes one recipe. "
                "`sweep` and `plan` search."
            )


def _check_one_model(request: Request) -> None:
    if request.cases:
        raise BadInput("This config lists cases, which only `autotune sweep` runs.")
    if request.model_axes:
        raise BadInput(
            f"model.{request.model_axes[0]} has several values, and this command takes one model. "
            "`autotune sweep` searches them with trials, and `autotune shape` proposes shapes by "
            "the prior."
        )
