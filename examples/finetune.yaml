# LoRA on a small chat model, from rows such as {"question": "...", "answer": "..."}.
output_dir: runs/finetune
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8, alpha: 16}
data:
  train: questions.jsonl
  validation_fraction: 0.05
  seq_len: 512
optimizer:
  learning_rate: 1e-3
  warmup_steps: 5
training:
  max_steps: 30
  batch_size: 2
  micro_batch_size: 1
  log_interval: 1
evaluation:
  eval_steps: 10
