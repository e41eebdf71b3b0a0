import gc
import os
import signal

import pytest
from hypothesis import settings

from tests.harness import Service, build_backend_flags
from tests.scripted import Scripted

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers(config):
    """Use 3 workers for the full suite, which is I/O-bound, and none for a selection."""
    return 3 if config.args_source is config.ArgsSource.TESTPATHS else 0


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would every process that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def restore_module_search_path():
    """A supervisor that a test runs in this process sets the variable for its children."""
    yield
    os.environ.pop("PYTHONSAFEPATH", None)


@pytest.fixture(scope="session")
def shared():
    with Scripted() as model, Service(*build_backend_flags(model)) as service:
        yield model, service


@pytest.fixture
def model(shared):
    """The scripted server behind `service`. Its rules last for one test."""
    yield shared[0]
    shared[0].clear()
    shared[0].verify()


@pytest.fixture
def service(shared, model):
    """The shared service. Each test must use unique prompts and responses."""
    return shared[1]


@pytest.fixture
def client(service):
    return service.client


@pytest.fixture
def no_collector():
    """Disable the garbage collector, so that objects in reference cycles stay alive."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()
