#!/usr/bin/env bash
# Usage: install.sh [trl] [verl] [verl-legacy] [openrlhf] [verifiers] [ms-swift] [nemo-gym]
#                   [skyrl] [grpcurl]
# Installs each, or with no arguments all, into an environment of its own: .peers/NAME.
# Needs uv, and micromamba for grpcurl. Does nothing for a peer that is up to date.
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)

# The contract suite's vLLM requires this version, so uv downloads and stores torch once for both.
torch=torch==2.14.0

install_trl() {
  create_environment 3.12 trl==1.21.1 "$torch"
}

# Not verl[verl-core]: that extra requires TransferQueue 0.1.12, and the latest release is 0.1.11.
install_verl() {
  create_environment 3.12 verl==0.10.0 transferqueue==0.1.11 pillow cachetools uvicorn fastapi "$torch"
}

# The last release with the legacy trainer, which OnePO uses.
install_verl-legacy() {
  create_environment 3.12 verl==0.9.1 transferqueue==0.1.11 pillow cachetools uvicorn fastapi "$torch"
}

install_openrlhf() {
  create_environment 3.12 openrlhf==0.11.2 "$torch"
}

# verifiers imports a name that renderers 0.5 removed.
install_verifiers() {
  create_environment 3.12 verifiers==0.5.2 "renderers<0.5"
}

# Its GRPO trainer imports msgspec, which it does not require.
install_ms-swift() {
  create_environment 3.12 ms-swift==4.6.0 msgspec "$torch"
}

# The resources server imports wandb, but not MLflow.
install_nemo-gym() {
  excluded="mlflow mlflow-skinny" create_environment 3.14 nemo-gym==0.7.0
}

install_skyrl() {
  create_environment 3.12 skyrl-gym==0.4.0
}

install_grpcurl() {
  micromamba create --quiet --yes --prefix "$peer" --channel conda-forge grpcurl
}

# Usage: create_environment PYTHON_VERSION REQUIREMENT...
# Installs the requirements and rubricd, without the packages in `excluded`: by default, those that
# only GPU training uses. The tests depend on internals of Ray and of other packages that the
# trainers leave unpinned, so a date fixes every version. Move it together with a trainer's version.
create_environment() {
  uv venv --quiet --no-project --python "$("$root/tests/python.sh" "$1")" "$peer"
  tr ' ' '\n' <<<"${excluded:-triton deepspeed flash-attn bitsandbytes wandb tensorboard}" \
    >"$peer/excluded.txt"
  uv pip install --quiet --no-config --python "$peer" --excludes "$peer/excluded.txt" \
    --exclude-newer 2027-01-08T00:00:00Z "${@:2}" grpcio protobuf
  echo "$root/src" >"$(echo "$peer"/lib/*/site-packages)/rubricd.pth"
}

(($#)) || set -- trl verl verl-legacy openrlhf verifiers ms-swift nemo-gym skyrl grpcurl
for name; do
  declare -F "install_$name" >/dev/null || { echo "unknown peer: $name" >&2 && exit 2; }
  peer=$root/.peers/$name
  stamp=$({ declare -f "install_$name" create_environment; echo "$root $torch"; } | cksum)
  [[ -f $peer/stamp && $(<"$peer/stamp") == "$stamp" ]] && continue
  echo "Installing $name" >&2
  rm -rf "$peer"
  "install_$name"
  echo "$stamp" >"$peer/stamp"
done
