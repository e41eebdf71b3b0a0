"""pyproject.toml declares every package that is imported directly."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.harness import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
BASE = PYPROJECT["project"]["dependencies"]
EXTRAS = [
    line for lines in PYPROJECT["project"]["optional-dependencies"].values() for line in lines
]
GROUPS = [line for lines in PYPROJECT["dependency-groups"].values() for line in lines]
LAYERS = {path.name for path in (ROOT / "src/rubricd").iterdir() if path.is_symlink()}
CLIENT_LAYERS = {"client", "protos", "rubrics"}
# A trainer's environment has these, and each peer's install script names its own packages.
TRAINERS = {"nemo_gym", "openrlhf", "swift", "torch", "transfer_queue", "verifiers", "verl"}
PEER_DIRECTORIES = ROOT / "tests/contract/peer", ROOT / "tests/trainers/peers"


def find_imports(path):
    """The top-level names that a file imports, other than the standard library's and our own."""
    modules = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Import(names=aliases):
                modules += [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, level=0):
                modules.append(module)
    names = {module.partition(".")[0] for module in modules}
    return names - sys.stdlib_module_names - {"benchmarks", "rubricd", "tests"}


@pytest.mark.parametrize(
    ("directories", "requirements", "exempt"),
    [
        pytest.param(CLIENT_LAYERS, BASE, TRAINERS, id="client"),
        pytest.param(LAYERS - CLIENT_LAYERS, BASE + EXTRAS, set(), id="service"),
        pytest.param({"benchmarks", "tests"}, BASE + EXTRAS + GROUPS, set(), id="development"),
    ],
)
def test_every_import_is_declared(directories, requirements, exempt):
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}
    distributions = packages_distributions()
    imports = {
        name: path
        for directory in directories
        for path in (ROOT / directory).rglob("*.py")
        if not any(map(path.is_relative_to, PEER_DIRECTORIES))
        for name in find_imports(path) - exempt
    }
    assert imports
    undeclared = {
        name: path
        for name, path in imports.items()
        if declared.isdisjoint(map(canonicalize_name, distributions.get(name, [name])))
    }
    assert not undeclared
