# An RWKV-7 of 0.8 million parameters, trained on the bytes of one text file.
# examples/compress.sh uses it as a compressor.
output_dir: runs/rwkv7
backend: torch

model:
  type: rwkv7
  layers: 3
  width: 128
  dropout: 0.1

data:
  train: tinyshakespeare.txt
  validation_fraction: 0.1
  seq_len: 256

optimizer:
  learning_rate: 4e-3
  beta2: 0.99
  weight_decay: 0.3
  warmup_steps: 20

training:
  max_steps: 1500
  batch_size: 12
  log_interval: 50

evaluation:
  eval_steps: 500

checkpoint:
  save_steps: 500
  save_total_limit: 2
