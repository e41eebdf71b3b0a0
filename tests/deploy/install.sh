#!/usr/bin/env bash
# Installs kube-apiserver, kubectl, etcd, Prometheus and promtool into .peers/kubernetes.
# Does nothing if that directory is up to date.
set -euo pipefail

peer=$(cd "$(dirname "$0")/../.." && pwd)/.peers/kubernetes
stamp=$(cksum <"$0")
[[ -f $peer/stamp && $(<"$peer/stamp") == "$stamp" ]] && exit 0

echo "Installing Kubernetes and Prometheus" >&2
rm -rf "$peer"
micromamba create --yes --quiet --prefix "$peer" --channel conda-forge \
  kubernetes-server=1.34 kubernetes-client=1.34 etcd prometheus

# conda-forge has no promtool. Debian's package is only unpacked, as installing it starts a server.
cd "$peer"
apt-get update -qq
apt-get download -qq -o APT::Sandbox::User=root prometheus
dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x --strip-components=2 ./usr/bin/promtool
rm prometheus_*.deb
echo "$stamp" >stamp
