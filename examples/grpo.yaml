# GRPO with LoRA on a small chat model, from the prompts that `python examples/sums.py` writes.
output_dir: runs/grpo
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
objective:
  type: grpo
  rewards: [last_number]
  num_generations: 8
  max_tokens: 32
data:
  train: sums/prompts.jsonl
  validation_fraction: 0.3
optimizer:
  learning_rate: 5e-4
  warmup_steps: 3
training:
  max_steps: 30
  batch_size: 4
  log_interval: 1
evaluation:
  eval_steps: 15
  score_at_start: true
