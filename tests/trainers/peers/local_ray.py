"""Starts Ray on loopback only."""

import contextlib
import importlib
import os
import tempfile

os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, 0 means 127.0.0.1
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # or under `uv run`, workers start in the wrong environment
    # For two busy cores.
    RAY_enable_worker_prestart="0",
    RAY_prestart_worker_first_driver="0",
    RAY_worker_niceness="0",
    RAY_worker_register_timeout_seconds="600",
)

import ray
from ray._private.node import Node


@contextlib.contextmanager
def local_ray():
    # Even with no dashboard and no usage statistics, that process asks clouds' metadata addresses
    # which cloud it is in. Nothing here needs it.
    assert Node.start_api_server
    Node.start_api_server = lambda *args, **kwargs: None
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
        # Ray gives its agents a fixed time to start, which a busy machine may spend on compiling.
        for agent in ("ray.dashboard.agent", "ray.dashboard.modules.reporter.reporter_agent"):
            importlib.import_module(agent)
        start_ray(directory)
        try:
            yield
        finally:
            ray.shutdown()


def start_ray(directory, attempt_count=4):
    try:
        ray.init(
            address="local",
            num_cpus=8,
            include_dashboard=False,
            object_store_memory=200 << 20,
            _temp_dir=directory,
        )
    except Exception as error:
        if attempt_count == 1 or "timed out during startup" not in str(error):
            raise
        ray.shutdown()
        start_ray(directory, attempt_count - 1)
