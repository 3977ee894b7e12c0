#!/usr/bin/env bash
# Prints the folder to add to PATH for the cluster tests, or nothing when PATH has every program.
set -euo pipefail
prefix="$(cd "$(dirname "$0")/../.." && pwd)/.cluster-tools"

missing() {
    for program in kube-apiserver kube-controller-manager etcd kubectl helm valkey-server prometheus; do
        command -v "$program" >/dev/null || printf '%s ' "$program"
    done
}

fail() {
    echo "The cluster tests need $(missing)on PATH, or micromamba to fetch them from conda-forge: $1" >&2
    exit 1
}

[ -z "$(missing)" ] && exit 0
PATH="$PATH:$prefix/bin"
if [ -n "$(missing)" ]; then
    command -v micromamba >/dev/null || fail "found no micromamba"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
        'kubernetes-server=1.34' 'kubernetes-client=1.34' kubernetes-helm etcd valkey-server prometheus >&2 ||
        fail "the fetch failed"
fi
echo "$prefix/bin"
