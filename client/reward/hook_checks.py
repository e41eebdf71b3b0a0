"""Checks that the installed trainer has the hooks that its plug-in depends on."""

import importlib.util
from pathlib import Path
from typing import Any

from rubricd.client.reward.errors import HookError


def require_attributes(owner: Any, *names: str) -> None:
    """Raises `HookError` unless a trainer's object, class or module has these attributes."""
    for name in names:
        if not hasattr(owner, name):
            owner_name = getattr(owner, "__name__", type(owner).__name__)
            raise HookError(f"{owner_name} has no attribute {name!r}")


def read_source(package: str, path: str) -> str:
    """Returns a file of an installed package without importing it, or "" if there is none."""
    spec = importlib.util.find_spec(package)
    files = (Path(root, path) for root in (spec and spec.submodule_search_locations) or ())
    return next((file.read_text(encoding="utf-8") for file in files if file.is_file()), "")


def require_source(package: str, path: str, text: str) -> None:
    """Raises `HookError` unless the file contains `text`. For code that runs in another process."""
    if text not in read_source(package, path):
        raise HookError(f"{package}/{path} does not contain {text!r}")
