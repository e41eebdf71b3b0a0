#!/usr/bin/env bash
# Usage: run.sh [pytest arguments]
# Runs the plug-ins under the real trainers, which it installs first if necessary.
set -euo pipefail

cd "$(dirname "$0")/../.."
tests/trainers/install.sh
exec uv run --no-sync pytest -m heavy --numprocesses 2 --dist loadfile tests/trainers "$@"
