#!/usr/bin/env bash
# Trains RWKV-7 on the first nine tenths of a text, then compresses and restores the tenth that it has not seen.
#   examples/compress.sh tinyshakespeare.txt [key=value ...]
set -euo pipefail
text=${1:?Name a text file, as in: examples/compress.sh tinyshakespeare.txt}
shift
run=runs/rwkv7
for override in "$@"; do
    if [[ $override == output_dir=* ]]; then run=${override#*=}; fi
done
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

unified-trainer train "$(dirname "$0")/rwkv7.yaml" "data.train=$text" data.encoding=raw "$@" "output_dir=$run"

tail -c "$((($(wc -c <"$text") + 9) / 10))" "$text" >"$work/held-out.txt"
unified-trainer compress "$run" "$work/held-out.txt" "$work/held-out.utrz"
unified-trainer decompress "$run" "$work/held-out.utrz" "$work/restored.txt"
cmp "$work/held-out.txt" "$work/restored.txt"
echo "The restored file is the same."
