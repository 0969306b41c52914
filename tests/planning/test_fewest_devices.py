"""`cluster.devices=min` gives what trying every count would give."""

import itertools
from contextlib import suppress

import pytest

import autotune
from autotune.cli.main import main
from autotune.inputs.config.request import load_requests
from autotune.planning.count_search import Finding, smallest_enough
from autotune.planning.estimate import Estimate
from autotune.planning.ranker import Ranker
from autotune.priors.uncertainty import SAFE

SMALL = "model=llama3-8b cluster=a100-40gb recipe.offload=none recipe.compile=false"
EXHAUSTIVE = (pytest.mark.heavy, pytest.mark.exhaustive)


def by_trying_every_count(words: list[str]) -> int:
    [unsized] = load_requests([*words, "cluster.devices=min"])
    for count in itertools.count(1):
        with suppress(autotune.BadInput):
            request = unsized.sized(count)
            ranking = Ranker.for_plan(request).rank(request.problem, request.axes, 0.5)
            rows = ranking.fastest_first(SAFE)
            days = request.problem.job.days
            if len(rows) and (not days or Estimate.of(ranking, rows[0]).days <= days):
                return count
    raise AssertionError("the counts never end")


@pytest.mark.parametrize(
    "settings",
    [
        SMALL,
        f"{SMALL} job.global_batch=30 job.tokens=1e10 job.days=1",
        pytest.param(f"{SMALL} job.tokens=1e11 job.days=3", marks=pytest.mark.heavy),
        pytest.param(f"{SMALL} job.global_batch=7 job.seq_len=32k", marks=pytest.mark.heavy),
        pytest.param("model=llama3-70b cluster=h100 job.tokens=2T job.days=30", marks=EXHAUSTIVE),
        pytest.param(
            "model=llama3-70b cluster=h100 job.tokens=2T job.days=45 job.global_batch=960 "
            "framework=megatron",
            marks=EXHAUSTIVE,
        ),
        pytest.param("model=llama3-405b cluster=h100 recipe.offload=none", marks=EXHAUSTIVE),
        pytest.param("model=mixtral-8x7b cluster=h100 job.tokens=1T job.days=20", marks=EXHAUSTIVE),
    ],
)
def test_the_search_agrees_with_trying_every_count(settings):
    best = autotune.plan(*settings.split(), "cluster.devices=min").answers[0]
    assert best.fit == "fits"
    assert best.problem.cluster.devices == by_trying_every_count(settings.split())


def test_a_count_is_found_though_larger_ones_are_not_enough():
    layouts = {count: count & -count for count in range(8, 4097, 8)}
    tried = set()

    def try_count(count):
        tried.add(count)
        efficiency = 1 if count % 64 == 0 or count == 1016 else 0.7
        return Finding(count * efficiency >= 1000, 1000 / efficiency)

    assert smallest_enough(layouts, try_count) == 1016
    assert len(tried) < 30


def test_a_batch_that_caps_the_devices_is_named_with_the_best_that_can_be_done():
    words = "model=gpt2 cluster=h100 cluster.devices=min job.global_batch=4 job.tokens=1T"
    with pytest.raises(autotune.NothingFits, match="global_batch=4 allows at most 4") as error:
        autotune.plan(*words.split(), "job.days=1")
    [way_out] = [word for word in str(error.value).split() if word.startswith("job.days=")][1:]
    assert autotune.plan(*words.split(), way_out).answers[0].duration.meets_deadline


def test_a_refusal_plans_no_count_that_is_too_small_to_be_the_soonest(monkeypatch):
    planned, rank = [], Ranker.rank

    def counting_rank(ranker, problem, *rest):
        planned.append(problem.cluster.devices)
        return rank(ranker, problem, *rest)

    monkeypatch.setattr(Ranker, "rank", counting_rank)
    words = "model=llama3-8b cluster=h100 job.global_batch=64 job.tokens=1T job.days=12"
    with pytest.raises(autotune.NothingFits, match="the soonest is 64 x h100"):
        autotune.plan(*words.split(), "cluster.devices=min", "parallelism=data")
    assert min(planned) > 8


def test_an_answer_that_offloads_says_how_much_and_gives_the_fewest_without(capsys):
    words = "plan model=llama3-8b cluster=a100-40gb cluster.devices=min parallelism=data"
    assert main(words.split()) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "GiB to each node's host memory. With recipe.offload=none, the fewest is" in text


def test_clusters_are_compared_each_at_its_own_fewest(capsys):
    words = "plan model=llama3-8b cluster=h100,a100-40gb cluster.devices=min recipe.offload=none"
    assert main([*words.split(), "parallelism=data"]) == 0
    text = capsys.readouterr().out
    assert "x h100 is the fewest" in text
    assert "x a100-40gb is the fewest" in text


def test_the_command_to_type_next_has_the_number(capsys):
    assert main(["plan", "model=gpt2", "cluster=h100", "cluster.devices=min"]) == 0
    assert "explain model=gpt2 cluster=h100 cluster.devices=1 " in capsys.readouterr().out


def test_a_report_finds_the_number_and_shows_the_deadline(here):
    words = "report model=gpt2 cluster=h100 cluster.devices=min job.tokens=10B job.days=1"
    assert main([*words.split(), "memory=none"]) == 0
    assert "job.days=1 is met at the median" in (here / "report.html").read_text()


@pytest.mark.parametrize("command", ["sweep", "explain", "export --to native", "config", "shape"])
def test_other_commands_send_min_to_plan(command, capsys):
    assert main([*command.split(), "model=gpt2", "cluster=h100", "cluster.devices=min"]) == 2
    assert "is a question for `autotune plan`" in capsys.readouterr().err
