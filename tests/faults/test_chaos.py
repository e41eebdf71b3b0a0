import pytest

from tests.faults import chaos


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_no_reward_is_lost_or_wrong_under_every_kind_of_fault():
    statistics = chaos.run_chaos_test(responses=2560, rounds=1, seed=1)
    assert statistics["kinds of fault"] == statistics["faults with work in flight"] == 21
    assert statistics["ejections by the workers"] > 0
