# Train a chat model to prefer one reply to another, with DPO and LoRA. It needs the hf extra.
# Any field can be overridden after the file's name, as in `data.train=mine.jsonl`.
backend: auto               # jax, torch, lightning or mlx; it may change whenever the run is continued
output_dir: runs/dpo

model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct   # or your supervised run, as in runs/finetune
  lora: {rank: 8, alpha: 16}                        # null trains all weights; then lower the rate to 1e-6

objective:
  type: dpo
  beta: 0.1                 # higher keeps the model closer to how it was at step 0
  loss: sigmoid             # or ipo, or sigmoid_norm

data:
  train: pairs.jsonl        # `chosen` and `rejected`, as texts or messages, with a `prompt` or that inside both
  validation_fraction: 0.05
  # `unified-trainer data dpo.yaml` shows the pairs, and what of them is trained on.

optimizer:
  learning_rate: 1e-5
  warmup_steps: 5

training:
  epochs: 1                 # or max_steps
  batch_size: 8             # pairs in one update
  micro_batch_size: 1       # pairs at a time; it saves memory and changes no result
  log_interval: 5

evaluation:
  eval_steps: 50            # logs eval_accuracy: the share of held-out pairs that the model gets right

checkpoint:
  save_steps: 50
  save_total_limit: 3       # the newest and the best always stay
