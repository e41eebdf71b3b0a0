#!/usr/bin/env bash
# Usage: run.sh [pytest arguments]
# Tests the report in the `chromium` on PATH. Where there is none, installs Debian's, as root.
set -euo pipefail

cd "$(dirname "$0")/../.."
if ! command -v chromium >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
    chromium fonts-dejavu-core >/dev/null
fi
exec uv run --group report pytest -m heavy tests/report "$@"
