"""Find the `vllm` executable: the user's, or the pinned version in an environment of its own."""

import fcntl
import os
import shutil
import sys
from pathlib import Path

import platformdirs

from rubricd.errors import StartupError
from rubricd.launcher.engines.gpus import read_driver_version
from rubricd.launcher.engines.process_group import start_process_group
from rubricd.runtime.engines import VLLM_VERSION

# Pins every dependency that vLLM leaves unpinned. Update it together with VLLM_VERSION.
DEPENDENCY_CUTOFF = "2027-01-06T00:00:00Z"
# The pinned vLLM is built for CUDA 13.
MIN_DRIVER_VERSION = 580
_OWN_VLLM_FIX = "install vLLM yourself and name it with --vllm PATH"


def find_vllm(name: str) -> Path:
    """`name` is an executable, on PATH or not, or the environment that has it."""
    path = os.path.expanduser(name)
    if not (executable := shutil.which(path) or shutil.which(os.path.join(path, "bin", "vllm"))):
        raise StartupError(f"--vllm {name} is not an executable, or an environment with bin/vllm")
    return Path(executable).absolute()


def install_vllm() -> Path:
    """Returns the pinned vLLM's executable, after installing it if necessary."""
    driver_version = read_driver_version()
    if int(driver_version.partition(".")[0]) < MIN_DRIVER_VERSION:
        raise StartupError(
            f"vLLM {VLLM_VERSION} needs NVIDIA driver {MIN_DRIVER_VERSION} or newer, and this "
            f"machine has {driver_version}. Upgrade the driver, or {_OWN_VLLM_FIX}"
        )
    directory = platformdirs.user_cache_path("rubricd", ensure_exists=True) / f"vllm-{VLLM_VERSION}"
    marker = directory / "installed"
    with open(f"{directory}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The interpreter is a link, which breaks if its Python is removed.
        if not (marker.exists() and (directory / "bin" / "python").exists()):
            print(f"Installing vLLM {VLLM_VERSION} in {directory}", file=sys.stderr, flush=True)
            shutil.rmtree(directory, ignore_errors=True)
            _run_uv("venv", "--quiet", "--no-project", "--python", sys.executable, str(directory))
            _run_uv(
                *("pip", "install", "--python", str(directory)),
                *("--only-binary", ":all:", "--exclude-newer", DEPENDENCY_CUTOFF),
                f"vllm=={VLLM_VERSION}",
            )
            marker.touch()
    return directory / "bin" / "vllm"


def _run_uv(*args: str) -> None:
    from uv import find_uv_bin

    # From the root directory, uv reads the user's settings and not those of the current project.
    command = [find_uv_bin(), "--directory", "/", *args]
    with start_process_group(command, os.environ, sys.stderr.fileno()) as process:
        if status := process.wait():
            raise StartupError(
                f"cannot install vLLM {VLLM_VERSION}: uv exited with status {status}, and its "
                f"output is above. Check the network and the free disk space, or {_OWN_VLLM_FIX}"
            )
