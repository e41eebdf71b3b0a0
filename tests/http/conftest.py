import pytest

from tests.harness import build_backend_flags
from tests.http.server import HttpService
from tests.scripted import Scripted


@pytest.fixture(scope="session")
def shared():
    """Replaces the pair behind the fixtures `model` and `service` with one that serves HTTP."""
    with Scripted() as model:
        with HttpService(*build_backend_flags(model), "--workers", 1) as service:
            yield model, service
