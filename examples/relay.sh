#!/usr/bin/env bash
# One run passes from MLX to JAX to torch, and then writes a sample. It needs those three extras.
# It changes hands at steps 100 and 200, so a shorter run ends on an earlier backend.
#   examples/relay.sh tinyshakespeare.txt [key=value ...]
set -euo pipefail

text=${1:?Name a text file, as in: examples/relay.sh tinyshakespeare.txt}
shift
config=$(dirname "$0")/llama.yaml
run=runs/llama
for override in "$@"; do
    if [[ $override == output_dir=* ]]; then run=${override#*=}; fi
done

unified-trainer train "$config" "data.train=$text" "$@" backend=mlx --stop-at 100
unified-trainer train "$config" "data.train=$text" "$@" backend=jax --stop-at 200
unified-trainer train "$config" "data.train=$text" "$@" backend=torch
unified-trainer generate "$run" --prompt "ROMEO:"
