"""Print the packages that the installed vLLM needs to serve, with its own pins."""

import re
from importlib.metadata import requires

# Kernels, compilers, media codecs and exporters, none of which the HTTP server imports.
UNUSED = re.compile(
    r"torch[a-z]|nvidia|flashinfer|quack|humming|tilelang|tokenspeed|numba|ninja|nvtx|depyf|ray\b"
    r"|fastsafetensors|instanttensor|opencv|pynvvideo|opentelemetry|mcp\b",
    re.IGNORECASE,
)

for requirement in requires("vllm"):
    if "extra ==" not in requirement and not UNUSED.match(requirement):
        print(requirement)
