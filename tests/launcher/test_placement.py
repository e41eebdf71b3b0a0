"""Which GPUs a launch uses, and how it places the engines on them."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rubricd.errors import StartupError
from rubricd.launcher.engines.config import LaunchConfig
from rubricd.launcher.engines.gpus import Gpu
from rubricd.launcher.engines.placement import (
    ACTIVATION_GIB,
    count_gpus,
    place_engines,
    plan_engines,
)
from rubricd.runtime.engines import get_flag_value
from tests.launcher.machine import STAND_IN_DIRECTORY, FakeMachine

BOTH = ("rever", "huatuo")


def build_gpus(sizes):
    return [Gpu(index=i, name="GPU", total_gib=size, free_gib=size) for i, size in enumerate(sizes)]


def list_layout(placements):
    """Each GPU's engine names, by GPU index."""
    layout = {}
    for placement in placements:
        layout.setdefault(placement.gpu.index, []).append(placement.engine.name)
    return layout


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Four 80 GiB GPUs, as this process sees them."""
    machine = FakeMachine(tmp_path, gpu_gib=[80] * 4)
    monkeypatch.setenv("FAKE_MACHINE", str(machine.directory))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.syspath_prepend(STAND_IN_DIRECTORY)
    monkeypatch.delitem(sys.modules, "pynvml", raising=False)
    yield machine
    sys.modules.pop("pynvml", None)


@pytest.mark.parametrize(
    ("families", "sizes", "expected"),
    [
        (BOTH, [80], {0: ["rever-judge", "huatuo", "rever-rubric"]}),
        (BOTH, [80, 80], {0: ["rever-judge", "rever-rubric"], 1: ["huatuo"]}),
        (BOTH, [80] * 3, {0: ["rever-judge", "rever-rubric"], 1: ["huatuo"], 2: ["rever-judge"]}),
        (["huatuo"], [80, 4, 40], {0: ["huatuo"], 2: ["huatuo"]}),
        (["rever"], [24] * 3, {0: ["rever-rubric"], 1: ["rever-judge"], 2: ["rever-judge"]}),
    ],
)
def test_judges_get_replicas_and_the_generator_shares(families, sizes, expected):
    assert (
        list_layout(place_engines(LaunchConfig(families=families), build_gpus(sizes))) == expected
    )


def test_the_larger_gpu_gets_the_larger_model():
    placements = place_engines(LaunchConfig(families=BOTH), build_gpus([40, 24, 24]))
    assert list_layout(placements)[0][0] == "huatuo"


@given(
    families=st.sampled_from([["rever"], ["huatuo"], BOTH]),
    sizes=st.lists(st.sampled_from([8, 16, 22.5, 32, 40, 45, 79.6, 140]), min_size=1, max_size=8),
    quantization=st.sampled_from([None, "fp8"]),
)
def test_every_engine_is_placed_and_no_gpu_is_overcommitted(families, sizes, quantization):
    launch = LaunchConfig(families=families, quantization=quantization)
    try:
        placements = place_engines(launch, build_gpus(sizes))
    except StartupError:
        assert max(sizes) < 79 and sum(size >= 32 for size in sizes) < len(launch.list_engines())
        return
    assert {placement.engine for placement in placements} == set(launch.list_engines())
    for gpu in build_gpus(sizes):
        assert sum(each.memory_fraction for each in placements if each.gpu == gpu) <= 0.92
    for placement in placements:
        engine = placement.engine
        weights_gib = engine.fp8_weights_gib if quantization else engine.weights_gib
        cache_gib = (
            placement.memory_fraction * placement.gpu.total_gib - weights_gib - ACTIVATION_GIB
        )
        assert cache_gib > engine.min_cache_gib - 0.2
        if engine.has_recurrent_state:
            vllm_default = 1024 if placement.gpu.total_gib >= 70 else 256
            sequence_count = get_flag_value(placement.args, "--max-num-seqs") or vllm_default
            assert int(sequence_count) * 18 / 1024 < cache_gib  # vLLM needs a block for each


def test_too_little_memory_names_the_fix():
    with pytest.raises(StartupError, match=r"huatuo 24 GiB.*24 GiB\).*--quantization fp8"):
        place_engines(LaunchConfig(families=["huatuo"]), build_gpus([24]))
    assert place_engines(LaunchConfig(families=["huatuo"], quantization="fp8"), build_gpus([24]))


@pytest.mark.parametrize(
    ("visible", "indexes", "expected"),
    [
        (None, (), [0, 1, 2, 3]),
        (None, (3, 1), [3, 1]),
        ("2, 3", (), [2, 3]),
        ("2,3", (1,), [3]),
        ("GPU-11,GPU-33aa-bbbb", (), [1, 3]),
        ("0,-1,2", (), [0]),
    ],
)
def test_gpus_count_within_cuda_visible_devices(machine, monkeypatch, visible, indexes, expected):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (
        list(list_layout(plan_engines(LaunchConfig(families=["huatuo"], gpus=indexes)))) == expected
    )


@pytest.mark.parametrize(
    ("visible", "indexes", "message"),
    [
        ("", (), "selects none of this machine's 4 GPUs"),
        ("MIG-1234", (), "whole GPUs"),
        ("2,3", (2,), "within CUDA_VISIBLE_DEVICES=2,3, which has 2"),
    ],
)
def test_a_hidden_gpu_is_never_used(machine, monkeypatch, visible, indexes, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(StartupError, match=message):
        plan_engines(LaunchConfig(families=["huatuo"], gpus=indexes))


def test_a_gpu_in_use_is_skipped_unless_it_is_named(machine):
    machine.update(used_gib={1: 30})
    assert count_gpus(LaunchConfig(families=BOTH)) == 3
    with pytest.raises(
        StartupError, match=r"GPU 1 .* in use by process 4242.*50 GiB is free.*--gpus"
    ):
        plan_engines(LaunchConfig(families=BOTH, gpus=(0, 1)))


def test_a_gpu_with_a_small_process_is_used_only_if_the_others_do_not_suffice(machine):
    machine.update(used_gib={0: 4, 2: 30})
    assert list(list_layout(plan_engines(LaunchConfig(families=BOTH)))) == [1, 3]
    machine.update(used_gib={0: 4, 1: 30, 2: 30, 3: 30})
    assert list(list_layout(plan_engines(LaunchConfig(families=BOTH)))) == [0]


def test_every_engine_on_a_shared_gpu_has_a_sequence_limit():
    for placement in place_engines(LaunchConfig(families=BOTH), build_gpus([79.6])):
        assert int(get_flag_value(placement.args, "--max-num-seqs") or 1024) <= 256


@pytest.mark.parametrize("flag", ["--gpu_memory_utilization", "--device-memory-utilization"])
def test_a_configured_memory_fraction_fits_beside_another_process(machine, flag):
    machine.update(used_gib={0: 30})
    engine_args = {"huatuo": (f"{flag}=0.5",)}
    [placement] = plan_engines(
        LaunchConfig(families=["huatuo"], gpus=(0,), engine_args=engine_args)
    )
    assert placement.memory_fraction == 0.5


def test_an_unreadable_gpu_is_not_reported_as_a_missing_one(machine, monkeypatch):
    import pynvml

    def raise_error(handle):
        raise pynvml.NVMLError("Not Supported")

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", raise_error)
    with pytest.raises(StartupError, match=r"cannot query GPU 0 .*Not Supported"):
        plan_engines(LaunchConfig(families=BOTH))


def test_without_a_gpu_the_real_nvml_bindings_give_a_message(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(StartupError, match="nvidia-smi"):
        plan_engines(LaunchConfig(families=BOTH))
