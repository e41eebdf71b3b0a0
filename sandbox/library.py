"""The standard library, served from memory to processes that cannot open files.

Python modules are packed into one private mapping, whose pages add no cost to a fork until they
are read. Extension modules cannot be loaded without opening a file, so they are preimported.
"""

import contextlib
import marshal
import mmap
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    BuiltinImporter,
    FrozenImporter,
    ModuleSpec,
    SourceFileLoader,
)
from importlib.util import cache_from_source
from types import CodeType, ModuleType

from rubricd.sandbox.confine import create_memory_file

STDLIB_DIRECTORY = os.path.dirname(os.__file__)

# Imported once, for all programs. Never add `random` or anything else with state of its own.
# `_hashlib` reads OpenSSL's configuration, and some builds have it built in.
_PREIMPORTED = ("collections", "json", "re", "string", "_hashlib")

# Compiled at start-up if the installation ships no bytecode. The rest is compiled on import.
_PRECOMPILED = {
    *("_strptime", "ast", "base64", "bisect", "calendar", "copy", "csv", "dataclasses"),
    *("datetime", "decimal", "difflib", "dis", "fractions", "hashlib", "heapq", "html"),
    *("inspect", "locale", "pprint", "random", "statistics", "textwrap", "tokenize", "weakref"),
}

# Unusable without a terminal, files, a network or other processes.
_EXCLUDED = {
    *("antigravity", "curses", "dbm", "distutils", "ensurepip", "idlelib", "lib2to3", "nis"),
    *("ossaudiodev", "pydoc_data", "readline", "spwd", "syslog", "tkinter", "turtle"),
    *("turtledemo", "venv", "_asyncio", "_crypt", "_curses", "_curses_panel", "_dbm", "_gdbm"),
    *("_interpchannels", "_interpqueues", "_interpreters", "_lsprof", "_multiprocessing"),
    *("_posixshmem", "_remote_debugging", "_ssl", "_tkinter", "_uuid", "_zoneinfo"),
}


class Library:
    """An import finder and loader."""

    def __init__(self) -> None:
        self._index: dict[str, tuple[int, int, bool]] = {}  # name: (start, end, is_package)
        with open(create_memory_file(), "w+b") as file:
            for name, path in _iterate_sources(STDLIB_DIRECTORY):
                start = file.tell()
                end = start + file.write(marshal.dumps(_load_code_or_source(name, path)))
                self._index[name] = (start, end, os.path.basename(path) == "__init__.py")
            file.flush()
            # Private, so that a program that makes it writable changes only its own copy.
            self._data = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)

    def install(self) -> None:
        """Replaces the import system's finders, so that no later import reads the file system."""
        for name in (*_PREIMPORTED, *_iterate_extensions()):
            with contextlib.suppress(ImportError):  # a shared library that is not installed
                import_module(name)
        sys.meta_path[:] = [BuiltinImporter, FrozenImporter, self]
        sys.path.clear()
        sys.path_importer_cache.clear()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._index:
            return None
        *_, is_package = self._index[name]
        return ModuleSpec(name, self, origin="stdlib", is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        start, end, _ = self._index[module.__name__]
        module.__file__ = f"<stdlib>/{module.__name__}"
        code = marshal.loads(self._data[start:end])
        if isinstance(code, bytes):
            code = compile(code, module.__file__, "exec", dont_inherit=True)
        exec(code, vars(module))


def _is_included(name: str) -> bool:
    is_standard = name in sys.stdlib_module_names or name.startswith("_sysconfigdata")
    return is_standard and name not in _EXCLUDED


def _iterate_sources(directory: str, package: str = "") -> Iterator[tuple[str, str]]:
    """Yields the name and path of each Python module under `directory`."""
    for entry in os.listdir(directory):
        name = entry.removesuffix(".py")
        if name in ("__init__", "__main__", "test", "tests") or not (package or _is_included(name)):
            continue
        path = os.path.join(directory, entry)
        if entry.endswith(".py"):
            yield package + name, path
        elif os.path.isfile(init_path := os.path.join(path, "__init__.py")):
            yield package + name, init_path
            yield from _iterate_sources(path, f"{package}{name}.")


def _load_code_or_source(name: str, path: str) -> CodeType | bytes | None:
    loader = SourceFileLoader(name, path)
    if name.partition(".")[0] in _PRECOMPILED or os.path.exists(cache_from_source(path)):
        return loader.get_code(name)
    return loader.get_data(path)


def _iterate_extensions() -> Iterator[str]:
    for directory in filter(os.path.isdir, sys.path):
        for entry in sorted(os.listdir(directory)):
            name = entry.partition(".")[0]
            if entry.endswith(tuple(EXTENSION_SUFFIXES)) and _is_included(name):
                yield name
