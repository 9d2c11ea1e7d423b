# Pretrain a small Llama. Any field can be overridden after the file's name, as in `data.train=book.txt`.
# `unified-trainer train THIS_FILE --dry-run` shows the sizes, and every other field.
backend: auto               # jax, torch, lightning or mlx; it may change whenever the run is continued
output_dir: runs/pretrain   # the same command continues a run that is there

model:
  type: llama               # or gpt2
  layers: 4
  width: 256
  heads: 4

data:
  train: train.txt          # text, JSONL, CSV or Parquet; a folder, a glob or a Hub name
  validation_fraction: 0.05
  tokenizer: bytes          # or a Hub name or folder, with the hf extra
  seq_len: 128

optimizer:
  name: adamw               # muon often needs fewer steps
  learning_rate: 1e-3
  weight_decay: 0.1
  warmup_steps: 20

training:
  max_steps: 300            # or epochs
  batch_size: 16            # rows in one update, over all devices
  precision: auto           # bf16 on an accelerator that has it, fp16 on an older GPU, fp32 on a CPU

evaluation:
  eval_steps: 100

checkpoint:
  save_steps: 100
  save_total_limit: 3       # the newest and the best always stay

parallel:
  devices: 1
