#!/usr/bin/env bash
# Usage: run.sh [VERSION [pytest arguments]]
# Runs the contract suite against the real `vllm serve`, which it installs first if necessary.
set -euo pipefail

cd "$(dirname "$0")/../.."
export CONTRACT_VLLM=${1:-0.36.0}
tests/contract/install.sh "$CONTRACT_VLLM"
# The tests of the shared server are one group, and those of --launch run beside them.
exec uv run --no-sync pytest -m heavy -n 2 --dist loadgroup tests/contract "${@:2}"
