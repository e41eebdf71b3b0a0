#!/usr/bin/env bash
# Usage: python.sh X.Y
# Prints the path of a Python X.Y interpreter. If uv finds none, installs one in .peers/python-X.Y:
# conda-forge's build where micromamba is available, and otherwise uv's own.
set -euo pipefail

if [[ $# != 1 || ! $1 =~ ^3\.[0-9]+$ ]]; then
  echo "usage: python.sh X.Y, for example python.sh 3.12" >&2
  exit 2
fi
version=$1
prefix=$(cd "$(dirname "$0")/.." && pwd)/.peers/python-$version
interpreter=$prefix/bin/python$version

if [[ ! -f $prefix/stamp ]]; then
  uv python find --system --no-project "$version" 2>/dev/null && exit 0

  echo "Installing Python $version" >&2
  rm -rf "$prefix"
  if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      "python=$version" >&2
  else
    UV_PYTHON_BIN_DIR=$prefix/bin uv python install --quiet --install-dir "$prefix" "$version" >&2
  fi
  "$interpreter" --version >"$prefix/version"
  mv "$prefix/version" "$prefix/stamp"
fi
echo "$interpreter"
