# A Llama of 3.3 million parameters, trained on the bytes of one text file:
#   unified-trainer train examples/llama.yaml data.train=tinyshakespeare.txt
output_dir: runs/llama

model:
  type: llama
  layers: 4
  width: 256
  heads: 4

data:
  train: tinyshakespeare.txt
  validation_fraction: 0.1
  seq_len: 128

optimizer:
  learning_rate: 1e-3
  weight_decay: 0.1
  warmup_steps: 20

training:
  max_steps: 300
  batch_size: 16
