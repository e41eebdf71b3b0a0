"""The entry point. It also runs on the client's Python and install, to say what is missing."""

import importlib.util
import platform
import signal
import sys

SERVICE_PYTHON = (3, 14)
# Enough of the `service` extra to tell that it is missing.
_SERVICE_MODULES = ("click", "grpc_health", "openai", "orjson", "sqlalchemy", "structlog", "zmq")


def find_install_problem() -> str | None:
    """Returns why the service cannot run in this environment, if it cannot."""
    if sys.version_info < SERVICE_PYTHON:
        required = ".".join(map(str, SERVICE_PYTHON))
        return (
            f"the command line needs Python {required}, and {sys.executable} is "
            f"{platform.python_version()}, on which only the client is installed. In a clone of "
            f'rubricd, use `uv run rubricd`, or run pip install ".[service]" with Python {required}'
        )
    if not all(map(importlib.util.find_spec, _SERVICE_MODULES)):
        return (
            "the command line needs the `service` extra. In a clone of rubricd, run: "
            'pip install ".[service]"'
        )
    return None


def main() -> None:
    if problem := find_install_problem():
        print(f"rubricd: {problem}", file=sys.stderr)
        sys.exit(2)
    from rubricd.launcher.hub import clamp_hub_timeouts

    clamp_hub_timeouts()
    from rubricd.cli.main import rubricd

    # Unwind on SIGTERM too, so that files are closed and temporary directories removed.
    signal.signal(signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number))
    rubricd(prog_name="rubricd")


if __name__ == "__main__":
    main()
