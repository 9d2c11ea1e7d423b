#!/usr/bin/env bash
# GRPO teaches a small chat model word problems, in a run that passes from MLX to JAX to torch.
# It needs the extras mlx, jax, torch and hf, and downloads 270 MB. It changes hands at steps 4 and 8.
#   examples/grpo.sh [key=value ...]
set -euo pipefail

here=$(dirname "$0")
python "$here/sums.py"
unified-trainer train "$here/grpo.yaml" "$@" backend=mlx --stop-at 4
unified-trainer train "$here/grpo.yaml" "$@" backend=jax --stop-at 8
unified-trainer train "$here/grpo.yaml" "$@" backend=torch
