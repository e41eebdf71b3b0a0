"""Download the local model from the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import snapshot_download

from rubricd.errors import StartupError


def download_model(repository: str) -> Path:
    """Returns the model's directory in the hub's cache, with the files that the engine reads."""
    try:
        directory = snapshot_download(
            repository,
            allow_patterns=["*.json", "*.jinja", "*.safetensors"],
            ignore_patterns=["*/*"],
        )
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        reason = " ".join(str(error).split())
        raise StartupError(f"it is not a directory, and downloading it failed: {reason}") from error
    return Path(directory)
