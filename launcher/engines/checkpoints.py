"""Locate a family's checkpoints: in a directory, or downloaded from the hub at one commit."""

import re
from pathlib import Path
from typing import NamedTuple

from rubricd.errors import StartupError
from rubricd.launcher.engines.config import LaunchConfig
from rubricd.prompts import rever
from rubricd.runtime import engines
from rubricd.runtime.engines import EngineSpec

_HUB_SOURCE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)?(?:@(\S+))?")
_CONFIG_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model")


class Checkpoint(NamedTuple):
    directory: Path
    # The commit, or None for a local directory.
    revision: str | None

    def get_model_path(self, engine: EngineSpec) -> Path:
        return self.directory / engine.subdirectory


def fetch_checkpoint(launch: LaunchConfig, family: str) -> Checkpoint:
    """Download what is missing, with progress on standard error. Raises `StartupError`."""
    source = _parse_source(launch, family)
    checkpoint = source if isinstance(source, Checkpoint) else _download(launch, family, *source)
    for engine in engines.list_engines([family]):
        if not (path := checkpoint.get_model_path(engine) / "config.json").is_file():
            raise StartupError(
                f"{path} does not exist. --checkpoint {family}=SOURCE needs a complete copy of "
                f"{engines.REPOSITORIES[family]}, or a repository with the same layout"
            )
    return checkpoint


def predict_checkpoint(launch: LaunchConfig, family: str) -> Checkpoint:
    """Returns what `fetch_checkpoint` would, offline. COMMIT stands for an unresolved revision."""
    source = _parse_source(launch, family)
    if isinstance(source, Checkpoint):
        return source
    from huggingface_hub.constants import HF_HUB_CACHE

    repository, revision = source
    commit = revision if revision and re.fullmatch(r"[0-9a-f]{40}", revision) else "COMMIT"
    cache_directory = Path(HF_HUB_CACHE, "models--" + repository.replace("/", "--"))
    return Checkpoint(cache_directory / "snapshots" / commit, commit)


def _parse_source(launch: LaunchConfig, family: str) -> Checkpoint | tuple[str, str | None]:
    """Returns a local checkpoint, or else a repository and its revision."""
    source = launch.checkpoints.get(family, "")
    if source and (directory := Path(source).expanduser()).is_dir():
        return Checkpoint(directory.resolve(), None)
    if not (match := _HUB_SOURCE.fullmatch(source)):
        raise StartupError(
            f"--checkpoint {family}={source} is not a directory, OWNER/REPOSITORY, "
            "OWNER/REPOSITORY@REVISION or @REVISION"
        )
    return match[1] or engines.REPOSITORIES[family], match[2]


def _download(
    launch: LaunchConfig, family: str, repository: str, revision: str | None
) -> Checkpoint:
    from huggingface_hub import snapshot_download  # slow to import

    patterns = [rever.GENERATOR_FILE, rever.JUDGE_FILE, rever.REFERENCE_FILE]
    for engine in engines.list_engines([family]):
        is_random = engines.has_random_weights(launch.get_extra_args(engine))
        file_patterns = _CONFIG_PATTERNS if is_random else (*_CONFIG_PATTERNS, "*.safetensors")
        patterns += [str(Path(engine.subdirectory, pattern)) for pattern in file_patterns]
    try:
        # One call resolves the revision once, so the weights and the prompts are of one commit.
        directory = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        raise StartupError(
            f"cannot download {repository}: {' '.join(str(error).split())}\n"
            "Check the network, the free space under HF_HOME and HF_TOKEN, and run the command "
            f"again, or name a local copy with --checkpoint {family}=DIRECTORY"
        ) from error
    return Checkpoint(directory, directory.name)
