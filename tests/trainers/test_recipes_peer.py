"""The recipes on `RewardClient`, in the trainers that are small enough to install."""

from tests.harness import ROOT
from tests.trainers import peer

pytestmark = peer.HEAVY

POINTS = [{"criterion": "Is kind.", "points": 3}, {"criterion": "Is short.", "points": 1}]


def test_the_skyrl_environment_scores_floors_and_aborts(service, tmp_path):
    job = {
        "recipe": str(ROOT / "examples/recipes/skyrl_env.py"),
        "prompt": [{"role": "user", "content": "skyrl"}],
        "columns": {"rubrics": POINTS},
        "completions": ["plan</think>[[scores 1 0]]", "cut [[scores 1]]", "</think>[[fail 400]]"],
    }
    variables = {"RUBRICD_THINKING": "true", "RUBRICD_OUTAGE_SECONDS": "0"}
    (*scores, error), _ = peer.run_script(
        "skyrl", "run_skyrl.py", tmp_path, job, RUBRICD_SERVER=service.address, **variables
    )
    assert scores == [0.75, 0] and "no reward after" in error
