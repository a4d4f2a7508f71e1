"""Plans that are fitted to a time. How well they keep it is measured in benchmarks/, not here."""

import json

import pytest
from jobs import assert_same_bits, component, history, summary

import medtrain
from medtrain.training.budget import LADDERS, _climb


@pytest.mark.parametrize(
    ("budget", "rung", "timings"), [(10, 0, 1), (1500, 0, 2), (3000, 1, 2), (8000, 2, 3), (10**6, 3, 4)]
)
def test_the_largest_recipe_that_gets_its_steps_is_taken(budget, rung, timings):
    recipes, timed = [recipe for _, recipe in LADDERS["cpu"]], []

    def steps_within_budget(recipe, _likely_steps):
        timed.append(recipe)
        return budget // 2 ** recipes.index(recipe)

    assert _climb(LADDERS["cpu"], steps_within_budget, 1) == (recipes[rung], budget // 2**rung)
    assert len(timed) == timings


def test_a_budget_is_resolved_once_and_then_resumes_and_repeats(jobs):
    def start(action, step):
        fault = component("handlers.fault", "Fault", action=action, marker=jobs.folder / action, step=step)
        return jobs.train("run", "trainer.budget=5s", "trainer.batch_size=null", *fault, ranks=3)

    killed = start("SIGKILL", 1).wait(1)
    plan = json.loads((killed.run / "plan.json").read_text())
    assert "Timing a few steps" in killed.output
    assert (plan["budget"], plan["batch_size"]) == ("5s", 3)
    later = [start("SIGTERM", 2).wait(143), start("SIGTERM", 2).wait()]
    assert not any("Timing" in job.output for job in later)
    assert summary(killed.run)["step"] == len(history(killed.run)) == plan["max_steps"]

    repeat = jobs.start("train", f"+config={killed.run / 'config.yaml'}", "run.dir=again", "handlers.fault=null").wait()
    assert_same_bits(jobs.folder / "again", killed.run)
    assert "Timing" not in repeat.output
    with pytest.raises(medtrain.UserError, match=r"trainer\.budget: '5s' in the run, '9s' now"):
        medtrain.train(
            medtrain.load_config("smoke", [f"run.dir={killed.run}", "trainer.budget=9s", "trainer.batch_size=3"])
        )
