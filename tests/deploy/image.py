"""The image's Python environment, built as its Dockerfile builds it, but without Docker."""

import re
import shutil
import subprocess

from tests.harness import ROOT


def list_build_context():
    """Return the paths that .dockerignore includes."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    return [line.removeprefix("!") for line in lines if line.startswith("!")]


def list_pip_installs():
    """The arguments of each `pip install` in the Dockerfile."""
    text = (ROOT / "deploy/Dockerfile").read_text()
    return [line.split() for line in re.findall(r"pip install --no-cache-dir (.+)", text)]


def get_python_version():
    """The X.Y of the Dockerfile's base image."""
    text = (ROOT / "deploy/Dockerfile").read_text()
    return re.search(r"^ARG BASE=python:(\d+\.\d+)", text, re.MULTILINE)[1]


def install_python(prefix):
    """Returns an interpreter of the image's version that the pods' users can run.

    The tests' own may be under root's home directory, and the system's may be too old.
    """
    create = ["micromamba", "create", "--quiet", "--yes", "--always-copy", "--prefix", prefix]
    packages = ["--override-channels", "--channel", "conda-forge", f"python={get_python_version()}"]
    subprocess.run([*create, *packages], check=True)
    subprocess.run(["chmod", "-R", "go+rX", prefix], check=True)
    return prefix / "bin/python"


def build_environment(directory):
    """Build the environment in `directory` and return its bin directory."""
    source, venv = directory / "source", directory / "venv"
    (source / "deploy").mkdir(parents=True)
    for name in list_build_context():
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, source / name)
    python = install_python(directory / "python")
    for step in (
        ["venv", "--no-project", "--python", python, venv],
        *(["pip", "install", "--python", venv, *arguments] for arguments in list_pip_installs()),
        ["pip", "check", "--python", venv],
    ):
        subprocess.run(["uv", "--quiet", *step], cwd=source, check=True)
    subprocess.run(["chmod", "-R", "go+rX", venv], check=True)  # as under Docker's umask
    return venv / "bin"
