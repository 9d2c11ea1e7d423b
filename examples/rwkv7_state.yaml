# Tunes only the initial state of an RWKV-7, from rows such as {"question": "...", "answer": "..."}.
output_dir: runs/state
model:
  pretrained: base.pth
  state_tuning: true
data:
  train: questions.jsonl
  validation_fraction: 0.05
  chat_template: rwkv_world
optimizer:
  warmup_steps: 5
training:
  max_steps: 30
  batch_size: 4
  log_interval: 5
evaluation:
  eval_steps: 10
