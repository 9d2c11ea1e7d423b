# DPO with LoRA on a small chat model, from the pairs that `python examples/sums.py` writes.
output_dir: runs/dpo
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
objective:
  type: dpo
data:
  train: sums/pairs.jsonl
  validation_fraction: 0.25
optimizer:
  learning_rate: 2e-4
  warmup_steps: 5
training:
  max_steps: 15
  batch_size: 8
  log_interval: 5
