"""Installing vLLM with the real uv, from a directory that has a small wheel of that name."""

import subprocess
import zipfile

import pytest

from rubricd.errors import StartupError
from rubricd.launcher.engines import installation
from rubricd.runtime.engines import VLLM_VERSION


@pytest.fixture
def wheel_directory(tmp_path, monkeypatch):
    directory = tmp_path / "wheels"
    directory.mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_FIND_LINKS", str(directory))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setattr(installation, "read_driver_version", lambda: "580.95.05")
    return directory


def write_wheel(directory):
    metadata_directory = f"vllm-{VLLM_VERSION}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: vllm\nVersion: {VLLM_VERSION}"
    files = {
        "vllm.py": "def main():\n    print('installed')",
        f"{metadata_directory}/METADATA": metadata,
        f"{metadata_directory}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
        f"{metadata_directory}/entry_points.txt": "[console_scripts]\nvllm = vllm:main",
        f"{metadata_directory}/RECORD": "",
    }
    with zipfile.ZipFile(directory / f"vllm-{VLLM_VERSION}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


def test_a_failed_installation_is_repeated_and_a_complete_one_is_reused(wheel_directory, capfd):
    with pytest.raises(StartupError, match=r"cannot install vLLM .* --vllm PATH"):
        installation.install_vllm()
    write_wheel(wheel_directory)
    executable = installation.install_vllm()
    assert subprocess.check_output([executable], text=True) == "installed\n"
    assert capfd.readouterr().out == ""  # standard output is for results
    assert installation.install_vllm() == executable and capfd.readouterr().err == ""
    assert installation.find_vllm(str(executable.parents[1])) == executable


def test_an_old_driver_is_reported_before_the_installation(wheel_directory, monkeypatch):
    monkeypatch.setattr(installation, "read_driver_version", lambda: "550.54.15")
    with pytest.raises(StartupError, match=r"driver 580 or newer.*550\.54\.15"):
        installation.install_vllm()


def test_a_missing_executable_is_refused(tmp_path):
    with pytest.raises(StartupError, match="is not an executable"):
        installation.find_vllm(str(tmp_path))
