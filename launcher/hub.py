"""Settings of the Hugging Face Hub's client, which downloads models and ReVeR's prompts."""

import contextlib
import os

# The client passes its timeouts to epoll, which takes a 32-bit count of milliseconds.
MAX_TIMEOUT_SECONDS = 2_000_000
_TIMEOUT_VARIABLES = "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"


def clamp_hub_timeouts() -> None:
    """Lower the hub's timeouts to `MAX_TIMEOUT_SECONDS`, for this process and its children.

    Call it before importing `huggingface_hub`, which reads the variables once.
    """
    for name in _TIMEOUT_VARIABLES:
        with contextlib.suppress(KeyError, ValueError):
            if int(os.environ[name]) > MAX_TIMEOUT_SECONDS:
                os.environ[name] = str(MAX_TIMEOUT_SECONDS)
