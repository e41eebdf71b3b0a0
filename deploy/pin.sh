#!/usr/bin/env bash
# Usage: pin.sh [--upgrade]
# Writes the image's pins from the `service` extra and the build backend.
# Keeps pins that still satisfy the requirements, unless --upgrade is given.
set -euo pipefail

cd "$(dirname "$0")/.."
uv pip compile pyproject.toml - --extra service --universal \
  --python-version "$(<.python-version)" --only-binary :all: --no-annotate \
  --custom-compile-command deploy/pin.sh --quiet --output-file deploy/requirements.txt "$@" <<<setuptools
