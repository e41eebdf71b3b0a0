#!/usr/bin/env bash
# Usage: run.sh [pytest arguments]
# Runs the tests that need PostgreSQL or minutes of load.
set -euo pipefail

cd "$(dirname "$0")/../.."
tests/faults/install.sh
exec uv run --no-sync pytest -m heavy --dist worksteal tests/faults tests/server "$@"
