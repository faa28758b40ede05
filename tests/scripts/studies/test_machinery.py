"""What makes the studies resumable and fair."""

import argparse
import math

import pytest
from runs import Runs
from steps_to_loss import share_of_steps
from sweep import Trial, tuned_runs

pytestmark = pytest.mark.usefixtures("trials_run")


@pytest.fixture
def args(tmp_path):
    return argparse.Namespace(json=tmp_path / "results.json", jobs=1)


def test_a_rerun_does_only_what_an_interruption_left(args, trials_run):
    trials = [Trial("a", 0.1, seed, False) for seed in range(3)]
    Runs(args).complete(lambda trial: {"loss": trial.seed}, trials[:2])
    results = Runs(args).complete(lambda _: {"loss": -1}, trials)
    assert [result["loss"] for result in results] == [0, 1, -1]
    assert trials_run == trials


def test_runs_with_other_settings_are_refused_and_kept(args):
    Runs(args, steps=1).complete(lambda _: {"loss": 0}, [Trial("a", 0.1, 0, False)])
    before = args.json.read_text()
    with pytest.raises(SystemExit, match="steps 1, not 2"):
        Runs(args, steps=2)
    assert args.json.read_text() == before


def test_rates_are_chosen_by_the_search_alone_and_beyond_its_ends(args):
    best = {"low": 0.5, "middle": 2, "high": 64}

    def run(trial):
        distance = abs(math.log(trial.rate / best[trial.contender]))
        diverged = trial.contender == "middle" and trial.rate == 1
        return {"loss": math.nan if diverged else distance if trial.searching else -distance}

    final = tuned_runs(Runs(args), run, best, [1, 2, 4], seeds=2, extra_rates=1)
    chosen = {name: [(result["rate"], result["seed"]) for result in own] for name, own in final.items()}
    assert chosen == {name: [(rate, 1), (rate, 2)] for name, rate in {"low": 0.5, "middle": 2, "high": 8}.items()}


@pytest.mark.parametrize(("goal", "share"), [(2.77, 0.23), (2.35, 0.65), (2.0, 1.0), (1.9, math.inf)])
def test_the_share_of_steps_is_where_the_loss_meets_the_controls(args, goal, share):
    ours = [{"contender": "a", "rate": 0.1, "seed": 1, "loss": 2.0}]
    found = share_of_steps(Runs(args), lambda steps, _: {"loss": 3 - steps / 100}, 100, ours, [{"loss": goal}])
    assert found == pytest.approx(share)
