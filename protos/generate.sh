#!/usr/bin/env bash
# Regenerates the committed stubs. pyproject.toml pins the generators in two dependency groups.
set -euo pipefail
cd "$(dirname "$0")/.."

# Usage: run_protoc GROUP PYTHON_VERSION [protoc arguments]
run_protoc() {
  local python
  python=$(tests/python.sh "$2")
  uv run --quiet --isolated --only-group "$1" --python "$python" \
    python -W ignore -m grpc_tools.protoc -Isrc "${@:3}"
}

files=(rubricd/protos/api.proto rubricd/protos/queue.proto)
run_protoc stub-code 3.11 --python_out=src "${files[@]}"
run_protoc stub-code 3.11 --grpc_python_out=src "${files[0]}"
run_protoc stub-types "$(<.python-version)" --mypy_out=quiet:src "${files[@]}"
