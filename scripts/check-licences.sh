#!/usr/bin/env bash
# Checks every dependency's licence against deny.toml, fetching cargo-deny once if need be.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=${TEMPER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/temper-nri}/cargo-deny
PATH=$PATH:$tools/bin
if ! command -v cargo-deny >/dev/null; then
  echo "installing cargo-deny" >&2
  # A ready build spares some minutes of compiling.
  micromamba create -qy -p "$tools" --override-channels -c conda-forge cargo-deny >/dev/null 2>&1 ||
    cargo install --locked --debug --root "$tools" cargo-deny
fi
cargo-deny --locked --workspace check licenses
