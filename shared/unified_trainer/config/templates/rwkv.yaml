# Train an RWKV-7 on bytes. Any field can be overridden after the file's name, as in `data.train=book.txt`.
backend: auto               # all four train it
output_dir: runs/rwkv       # afterwards: unified-trainer compress runs/rwkv IN OUT

model:
  type: rwkv7
  layers: 3
  width: 128                # a multiple of the head size, 64
  dropout: 0.1

data:
  train: train.txt
  validation_fraction: 0.05
  tokenizer: bytes          # which compress needs; or rwkv_world, with the rwkv extra
  seq_len: 256

optimizer:
  learning_rate: 4e-3
  beta2: 0.99
  weight_decay: 0.3
  warmup_steps: 20

training:
  max_steps: 1500           # or epochs
  batch_size: 12
  log_interval: 50

evaluation:
  eval_steps: 500

checkpoint:
  save_steps: 500
  save_total_limit: 2       # the newest and the best always stay
