#!/usr/bin/env bash
# A LoRA fine-tune passes from MLX to JAX to torch, and plain Transformers answers with the result.
# It needs the extras mlx, jax, torch and hf, and downloads 270 MB. It changes hands at steps 10 and 20.
#   examples/finetune.sh questions.jsonl [key=value ...]
set -euo pipefail

rows=${1:?Name a file with the fields question and answer, as in: examples/finetune.sh questions.jsonl}
shift
here=$(dirname "$0")
run=runs/finetune
for override in "$@"; do
    if [[ $override == output_dir=* ]]; then run=${override#*=}; fi
done

unified-trainer train "$here/finetune.yaml" "data.train=$rows" "$@" backend=mlx --stop-at 10
unified-trainer train "$here/finetune.yaml" "data.train=$rows" "$@" backend=jax --stop-at 20
unified-trainer train "$here/finetune.yaml" "data.train=$rows" "$@" backend=torch
unified-trainer export "$run" "$run-merged" --format hf
python "$here/ask.py" "$run-merged" "A loom weaves 3 metres an hour. How much does it weave in 8 hours?"
