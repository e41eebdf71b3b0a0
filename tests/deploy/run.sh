#!/usr/bin/env bash
# Usage: run.sh [pytest arguments]
# Checks deploy/ against a real API server, PostgreSQL, Prometheus and vLLM's flag parser.
# Installs them first if necessary.
set -euo pipefail

cd "$(dirname "$0")/../.."
tests/deploy/install.sh
tests/faults/install.sh
tests/contract/install.sh 0.36.0
exec uv run --no-sync pytest -m heavy -n 3 --dist loadfile tests/deploy "$@"
