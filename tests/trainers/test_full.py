"""`trainer=full` learns, measures every rank, reports its failures and leaves its worker clean."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from autotune.schema.errors import BadInput
from autotune.schema.run import Failure, FileRendezvous, Rank, Step
from autotune.trainers.full import train
from autotune.trainers.training import Training
from support.problems import GPT_OSS, make_problem, make_run
from support.ranks import burden_next_run, open_files_and_threads


def test_every_rank_reports_the_slowest_rank_and_the_highest_peak(ranks):
    baseline_bytes = ranks.train(make_run()).figures.peak_bytes
    ranks.call(burden_next_run, rank=1)
    first, second = (
        [event for event in events if isinstance(event, Step)]
        for events in ranks.events(make_run())
    )
    assert first == second
    assert all(step.time_s >= 0.3 for step in first)  # the sleep's lower bound, not a speed
    assert first[-1].peak_bytes >= 10**7 > 2 * baseline_bytes


def test_memory_is_watched_in_warm_up_and_never_in_a_timed_step(tmp_path, monkeypatch):
    watched, real_step = [], Training.step

    def step(self, batch):
        watched.append(_get_current_dispatch_mode() is not None)
        return real_step(self, batch)

    monkeypatch.setattr(Training, "step", step)
    rank = Rank(index=0, rendezvous=FileRendezvous(path=str(tmp_path / "store")))
    events = train(make_run(make_problem(devices=1), steps=5), rank)
    steps = [event for event in events if isinstance(event, Step)]
    assert watched == [step.warmup for step in steps] == [True, True, False, False, False]
    assert not torch.distributed.is_initialized()


def test_it_learns_the_text_that_it_is_given(ranks):
    problem = make_problem(devices=1, learning_rate=1e-2)
    run = replace(make_run(problem, steps=40, micro_batch=8), text="one two three four " * 100)
    steps = ranks.train(run).steps
    assert steps[0].loss == pytest.approx(torch.tensor(problem.model.vocab).log().item(), rel=0.05)
    assert steps[-1].loss < 0.5


def test_clipping_changes_the_update(ranks):
    def last_loss(grad_clip):
        problem = make_problem(devices=1, grad_clip=grad_clip, learning_rate=1e-2, adam_eps=1e-3)
        return ranks.train(make_run(problem, micro_batch=8)).steps[-1].loss

    assert last_loss(None) == last_loss(1e6) < last_loss(1e-3) - 0.05


def test_a_loss_that_is_not_finite_is_rejected(ranks):
    for events in ranks.events(make_run(make_problem(learning_rate=1e15), steps=8)):
        assert isinstance(events[-1], Failure)
        assert events[-1].status == "rejected"


def test_an_illegal_recipe_is_refused_and_not_adjusted():
    with pytest.raises(BadInput, match="micro_batch=3"):
        next(train(make_run(micro_batch=3), Rank(index=0)))


@pytest.mark.heavy
def test_warm_ranks_leak_no_files_or_threads(ranks):
    def train_each_layout():
        for recipe in ({"tp": 2, "sequence_parallel": True}, {"zero": 3}, {"zero": 1}):
            assert ranks.train(make_run(steps=3, micro_batch=4, **recipe)).status == "ok"
        balanced_muon = {"zero": 3, "optimizer": "muon", "balanced_muon": True}
        for recipe in ({"pp": 2}, {"cp": 2, "ep": 2, "zero": 3}, balanced_muon):
            run = make_run(make_problem(GPT_OSS), steps=3, micro_batch=4, **recipe)
            assert ranks.train(run).status == "ok"
        return ranks.call(open_files_and_threads)

    before = train_each_layout()
    for _ in range(3):
        after = train_each_layout()
    assert after <= before


def test_a_pipeline_stage_that_runs_out_of_memory_reports_an_oom(ranks):
    recipe = {"pp": 2, "pp_schedule": "gpipe", "micro_batch": 2}
    peak_bytes = ranks.train(make_run(make_problem(seq_len=256), **recipe)).figures.peak_bytes
    capped = make_problem(seq_len=256, memory_bytes=peak_bytes // 4)
    outcome = ranks.train(make_run(capped, **recipe))
    assert outcome.status == "oom", outcome.traceback
