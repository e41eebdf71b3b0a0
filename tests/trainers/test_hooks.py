"""The plug-ins against mocks of trainers, for moved hooks and for modes that no peer runs."""

import asyncio
import runpy
import sys
from types import ModuleType, SimpleNamespace

import pytest

from rubricd.client import trl
from rubricd.client.reward.errors import HookError, TrainingAbortError
from tests.harness import ROOT
from tests.scripted import compute_expected_score
from tests.trainers.peer import get_judged_texts

VERL_FILES = {
    "verl/trainer/ppo/v1/replay_buffer.py": """f"Unknown status: {tag['status']}\"""",
    "transfer_queue/interface.py": '"TransferQueueController", namespace="transfer_queue"',
}


class Base:
    def __init__(self, *args, **kwargs):
        pass


def load_plugin(name):
    return runpy.run_path(str(ROOT / "client" / f"{name}.py"))


@pytest.fixture
def mock_module(monkeypatch):
    def mock_module(name, **attributes):
        module = ModuleType(name)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)
        return module

    return mock_module


@pytest.mark.parametrize(
    "name",
    ["processing_class", "reward_funcs", "num_generations", "model", "completion_ids", "__self__"],
)
def test_trl_names_the_missing_attribute(name):
    class Trainer:
        processing_class, reward_funcs, num_generations, model = None, (), 2, None

        def log_metric(self, name, value):
            pass

    arguments = {"trainer_state": None, "log_metric": Trainer().log_metric, "completion_ids": [[1]]}
    if name == "__self__":
        arguments["log_metric"] = lambda name, value: None
    elif not arguments.pop(name, None):
        delattr(Trainer, name)
    with pytest.raises(HookError, match=name):
        trl.RubricReward(thinking=False)(["p"], ["r"], **arguments)


@pytest.mark.parametrize("changed_path", VERL_FILES)
def test_verl_is_rejected_if_its_queue_cannot_abort_the_run(changed_path, tmp_path, mock_module):
    for path, text in VERL_FILES.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    for package in ("verl", "transfer_queue"):
        spec = SimpleNamespace(submodule_search_locations=[tmp_path / package])
        mock_module(package, __spec__=spec)
    load_plugin("verl")
    (tmp_path / changed_path).write_text("")
    with pytest.raises(HookError, match=changed_path):
        load_plugin("verl")


def test_a_verl_manager_that_bypasses_the_reward_function_aborts_the_run(mock_module):
    class Manager(Base):
        async def run_single(self, data):
            return {"reward_score": 1.0, "reward_extra_info": {}}

    managers = SimpleNamespace(NaiveRewardManager=Manager, DAPORewardManager=Manager)
    mock_module("verl.experimental.reward_loop", reward_manager=managers)
    reward = SimpleNamespace(get={}.get, custom_reward_function=SimpleNamespace(path=None))
    manager_class = load_plugin("verl_manager")["RubricRewardManager"]
    with pytest.raises(TrainingAbortError, match="did not return its compute_score's result"):
        asyncio.run(manager_class(SimpleNamespace(reward=reward), None, None).run_single(None))
    del Manager.run_single
    with pytest.raises(HookError, match="Manager has no attribute 'run_single'"):
        load_plugin("verl_manager")


def test_an_openrlhf_executor_that_bypasses_the_reward_function_aborts_the_run(mock_module):
    class Executor(Base):
        _fetch_rewards_via_func = None

        async def execute(self):
            return {"reward": None}

    mock_module("openrlhf.utils.agent", SingleTurnAgentExecutor=Executor)
    with pytest.raises(HookError, match="no reward"):
        asyncio.run(load_plugin("openrlhf_agent")["AgentExecutor"]().execute())
    del Executor._fetch_rewards_via_func
    with pytest.raises(HookError, match="_fetch_rewards_via_func"):
        load_plugin("openrlhf_agent")


def test_verls_sampler_raises_if_the_rewards_keys_are_not_in_the_queue(mock_module):
    class Buffer(Base):
        generate_sequences = None

        def sample(self, **_):
            return SimpleNamespace(keys=["uid_0_0"]), {}

    buffers = SimpleNamespace(ReplayBuffer=Buffer, ReplayBufferAsync=Buffer)
    v1 = mock_module("verl.trainer.ppo.v1", replay_buffer=buffers, AgentLoopManagerTQ=Buffer)
    mock_module("verl.trainer.ppo", reward=None, v1=v1)
    mock_module("verl.experimental.agent_loop", AgentLoopManager=Buffer)
    mock_module("verl.utils.import_utils", load_extern_object=None)
    mock_module("rubricd.client.verl_manager", create_client=None)
    mock_module("transfer_queue", kv_batch_get=lambda *_: {"extra_fields": [{}]})
    with pytest.raises(RuntimeError, match="no rubric_status"):
        load_plugin("verl_trainer")["_SyncSampler"]().sample(1, "train", 1)
    del Buffer.sample
    with pytest.raises(HookError, match="Buffer has no attribute 'sample'"):
        load_plugin("verl_trainer")


@pytest.fixture
def swift_reward(mock_module):
    """Called without a trainer, as under Ray."""
    mock_module("swift.rewards", ORM=Base, orms={})
    return load_plugin("ms_swift")["orms"]["rubricd"]


def test_swifts_prompt_ends_before_the_policys_first_turn(swift_reward, service, model):
    prefix = "<think>\n\n</think>\n\n"  # of a template with thinking disabled
    texts = (
        "Earlier.",
        "Reply.",
        "swift turns",
        f"{prefix}Guess.",
        "Wrong.",
        f"{prefix}[[scores 1]]",
    )
    messages = [
        {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)
    ]
    reward = swift_reward(address=service.address, thinking=False)
    [score] = reward([texts[-1]], messages=[messages], rollout_infos=[{"num_turns": 2}])
    rubric = service.client.rubric(messages[:3], generate=False)
    assert score == pytest.approx(compute_expected_score("[[scores 1]]", rubric.items))
    conversation, answer = get_judged_texts(model, "swift turns")
    assert "Wrong." in conversation and "think" not in conversation and answer == "[[scores 1]]"
    with pytest.raises(TrainingAbortError, match="images is part of the prompt"):
        reward([texts[-1]], messages=[messages], images=[["cat.png"]])
    with pytest.raises(ValueError, match="counts a missing reward as 0"):
        swift_reward(thinking=False, on_failure="mask")
