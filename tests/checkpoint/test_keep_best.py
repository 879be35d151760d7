"""CHECKPOINT.KEEP_BEST."""

import os
import signal

import pytest
from ranks import on_ranks, run_ranks, statuses
from support import hook, load, make_data, saved_iterations, train

import hookreg

# By iteration. The fifth is the second best, and was never the best so far.
SCORES = {1: 5.0, 2: 9.0, 3: 1.0, 4: 7.0, 5: 8.0, 6: 2.0, 7: float("nan"), 8: 3.0}
KEYS = "OPTIMIZER.max_iterations=8", "TEST_EVERY_NUM_ITERS=1", "CHECKPOINT.KEEP_LAST=1"
BY_METRIC = "CHECKPOINT.BEST_METRIC=score", "CHECKPOINT.CHECKPOINT_FREQUENCY=0"
both_ways = pytest.mark.parametrize("way", [(), BY_METRIC], ids=["first meter", "BEST_METRIC"])


class Score:
    higher_is_better = True

    def reset(self):
        pass

    def update(self, output, target):
        pass

    def compute(self):
        return 0.0

    def merge_state(self, others):
        pass

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def run(*overrides, count=3, hooks=(), scores=SCORES):
    def score(task):
        task.metrics["score"] = scores[task.iteration]

    overrides = *KEYS, f"CHECKPOINT.KEEP_BEST={count}", *overrides
    hooks = [hook("score", on_phase_end=score), *hooks]
    return train(*overrides, hooks=hooks, test_data=make_data(8), meters={"score": Score()})


@both_ways
@pytest.mark.parametrize(("count", "kept"), [(1, [2, 8]), (3, [2, 4, 5, 8])])
def test_the_best_few_are_kept_beside_the_last(way, count, kept):
    run(*way, count=count)
    assert saved_iterations() == kept
    assert not way or load("run/best.pt")["iteration"] == 2


@both_ways
@pytest.mark.slow
def test_two_ranks_keep_the_same_across_a_kill(way):
    def kill(task):
        if task.iteration == 6:
            os.kill(os.getpid(), signal.SIGKILL)

    killed = run_ranks(2, lambda _: run(*way, hooks=[hook("kill", on_forward=kill)]))
    assert statuses(killed) == [-9, -9]
    on_ranks(2, lambda _: run(*way).iteration)
    assert saved_iterations() == [2, 4, 5, 8]


@both_ways
def test_a_resume_before_the_first_evaluation_does_not_rank_the_training_score(way):
    def stop(task):
        task.metrics["score"] = 100.0
        task.stop()

    run(*way, hooks=[hook("stop", on_phase_end=stop, after=("score",))])
    run(*way)
    assert saved_iterations() == [2, 4, 5, 8]


@both_ways
def test_a_rollback_takes_the_abandoned_steps_out_of_the_ranking(way):
    scores = dict(SCORES)

    def go_back(task):
        if task.iteration == 5 and not task.rollbacks:
            scores[5] = 0.0
            details = {"first_bad_iteration": 4}
            task.report(hookreg.Incident("spike", "Go back.", "rollback", details=details))

    run(*way, hooks=[hook("back", on_backward=go_back)], scores=scores, count=2)
    assert saved_iterations() == [2, 4, 8]
