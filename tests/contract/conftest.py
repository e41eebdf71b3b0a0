import pytest

from tests.cases.judging import Trial, open_scripted_trial
from tests.contract.vllm import REAL_VLLM_MARKS, Vllm
from tests.harness import Service, build_backend_flags


@pytest.fixture(scope="session")
def vllm():
    with Vllm() as server:
        yield server


@pytest.fixture(scope="session")
def service_on_vllm(vllm):
    with Service(*build_backend_flags(vllm)) as service:
        yield service


@pytest.fixture(params=["0.33", "0.18", pytest.param("real", marks=REAL_VLLM_MARKS)])
def trial(request):
    """Run the test against each scripted vLLM dialect and, as a heavy test, the real vLLM."""
    get_fixture = request.getfixturevalue
    if request.param == "real":
        yield Trial(get_fixture("service_on_vllm").client, get_fixture("vllm"))
        get_fixture("vllm").clear()
        get_fixture("vllm").verify()
    else:
        with open_scripted_trial(
            get_fixture("client"), get_fixture("model"), dialect=request.param
        ) as trial:
            yield trial
