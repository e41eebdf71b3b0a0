"""The image's inputs are consistent with pyproject.toml."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy import image
from tests.harness import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_pins_cover_the_service_extra_and_the_build():
    text = (ROOT / "deploy/requirements.txt").read_text()
    assert "://" not in text
    pins = {}
    for line in text.splitlines():
        if not line.startswith("#"):
            pin = Requirement(line)
            [exact] = pin.specifier
            assert exact.operator == "=="
            pins.setdefault(canonicalize_name(pin.name), []).append(exact.version)
    project = PYPROJECT["project"]
    service = project["dependencies"] + project["optional-dependencies"]["service"]
    for line in service + PYPROJECT["build-system"]["requires"]:
        requirement = Requirement(line)
        versions = pins.get(canonicalize_name(requirement.name))
        assert versions and all(map(requirement.specifier.contains, versions)), (
            f"{line}: run deploy/pin.sh"
        )


def test_the_image_has_the_projects_python():
    assert image.get_python_version() == (ROOT / ".python-version").read_text().strip()


def test_pip_fetches_nothing_but_the_pins():
    pins, project = image.list_pip_installs()
    assert {"--no-deps", "--only-binary", "deploy/requirements.txt"} <= set(pins)
    assert {"--no-deps", "--no-build-isolation"} <= set(project)


def test_build_context_contains_every_package():
    directories = PYPROJECT["tool"]["setuptools"]["package-dir"].values()
    assert {directory.partition("/")[0] for directory in directories} <= set(
        image.list_build_context()
    )
