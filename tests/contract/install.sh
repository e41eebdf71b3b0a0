#!/usr/bin/env bash
# Usage: install.sh [VERSION]
# Installs vLLM without its GPU kernels, and a model without weights, into .peers/vllm-VERSION.
# Needs uv, and about 6 GB. Does nothing if that directory is up to date.
set -euo pipefail

version=${1:-0.36.0}
recipe=$(cd "$(dirname "$0")" && pwd)
peer=$recipe/../../.peers/vllm-$version
stamp=$(cat "$recipe"/{install.sh,peer/packages.py,peer/model.py} | cksum)
[[ -f $peer/stamp && $(<"$peer/stamp") == "$stamp" ]] && exit 0

echo "Installing vLLM $version" >&2
rm -rf "$peer"
uv venv --quiet --no-project --python "$("$recipe/../python.sh" 3.12)" "$peer"
echo triton >"$peer/excluded.txt" # torch's GPU compiler

# The date pins every dependency that vLLM leaves unpinned. Update it together with vLLM's version.
install_packages() {
  uv pip install --quiet --no-config --python "$peer" --only-binary :all: \
    --exclude-newer 2027-01-06T00:00:00Z --excludes "$peer/excluded.txt" "$@"
}

# trl is here for its copy of Qwen3.5's chat template.
install_packages --no-deps "vllm==$version" trl==1.21.1
"$peer/bin/python" "$recipe/peer/packages.py" >"$peer/requirements.txt"
install_packages --requirement "$peer/requirements.txt"
# The hub's client overflows on a timeout above 24 days, which the environment may set.
HF_HUB_ETAG_TIMEOUT=600 "$peer/bin/python" "$recipe/peer/model.py" "$peer/model"
# 0.18 runs without a GPU only if its version says that it was built for that.
sed -i '0,/^Version: .*/s//&+cpu/' "$peer"/lib/*/site-packages/vllm-*.dist-info/METADATA
echo "$stamp" >"$peer/stamp"
