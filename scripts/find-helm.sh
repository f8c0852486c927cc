#!/usr/bin/env bash
# Prints the path of a Helm: the one on PATH, or else one that is fetched from conda-forge once.
set -euo pipefail

tools=${TEMPER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/temper-nri}/helm
PATH=$PATH:$tools/bin
# Tests that run at the same time must not both fetch it.
mkdir -p "$(dirname "$tools")"
exec 9>"$tools.lock"
flock 9
if ! command -v helm >/dev/null; then
  if ! command -v micromamba >/dev/null; then
    echo "The chart's tests need Helm. Install it, or micromamba to fetch it with." >&2
    exit 1
  fi
  echo "installing Helm" >&2
  micromamba create -qy -p "$tools" --override-channels -c conda-forge kubernetes-helm >&2
fi
command -v helm
