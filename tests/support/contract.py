"""What must hold of every runner, wherever its trials run."""

from contextlib import ExitStack
from dataclasses import replace

from autotune.schema.observer import Observer
from autotune.schema.run import PruningPoint, Step
from autotune.tuning.dry_run import first_trials
from autotune.tuning.preflight import find_candidates
from autotune.tuning.runners.protocol import RunnerContext, Submission
from autotune.tuning.runners.selection import requested_runner


def finish(runner, submission):
    """Run one submission, check what holds of any run, and return its outcome."""
    assert runner.has_idle_workers
    runner.submit(submission)
    assert not runner.has_idle_workers  # search.concurrency is 1
    updates = list(runner.updates())
    *steps, outcome = [update for _, update in updates]
    assert {number for number, _ in updates} == {submission.number}
    assert all(isinstance(step, Step) for step in steps)
    assert outcome.trainer == runner.fidelity
    assert runner.has_idle_workers
    assert not list(runner.updates())
    return outcome


def check_contract(request, here, has_started_nothing, long_run_steps=400):
    """Check that the request's runner starts lazily, runs, repeats, prunes and stops."""
    capabilities = request.trainer.capabilities
    candidates = find_candidates(request, Observer())
    candidate = next(first_trials(request, candidates))

    runner = requested_runner(request).for_sweep(request, candidates)
    runner.check([candidate], Observer())
    command = runner.command_for(request, 0, candidate.recipe)
    assert (command is not None) == capabilities.runs_own_command
    assert (runner.fidelity == "full") == capabilities.runs_whole_job
    assert runner.startup.expected_s < runner.startup.allowed_s
    assert has_started_nothing()

    with ExitStack() as exit_stack:
        context = RunnerContext(
            folder=here / "mine",
            observer=Observer(),
            exit_stack=exit_stack,
            max_concurrency=8,
            earlier_outcomes=[],
            limit_timeout=float,
        )
        runner.start(context)
        run = request.run(candidate.recipe)
        submission = Submission(number=7, run=run, prediction=candidate.prediction, timeout_s=300)
        first = finish(runner, submission)
        assert first.status == "ok", first.message
        assert (first.figures.time_evidence != "predicted") == capabilities.times_steps
        assert runner.carry_over(first, request.problem.model, run.recipe) == first

        repeat = finish(runner, replace(submission, first_outcome=first))
        assert (repeat.status, repeat.figures.evidence) == ("ok", first.figures.evidence)

        if runner.can_prune:
            at_step_3 = PruningPoint(3, should_stop=lambda steps: True)
            longer = replace(
                submission, run=replace(run, steps=long_run_steps), pruning_point=at_step_3
            )
            assert finish(runner, longer).status == "pruned"

        if capabilities.runs_quality_gate:
            [outcome] = runner.side_by_side([run], "support.trainers.made_up_steps", 300)
            assert outcome.status == "ok"
