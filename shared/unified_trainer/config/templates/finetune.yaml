# Fine-tune a chat model with LoRA. It needs the hf extra, and downloads the model.
# Any field can be overridden after the file's name, as in `data.train=mine.jsonl`.
backend: auto               # jax, torch, lightning or mlx; it may change whenever the run is continued
output_dir: runs/finetune   # afterwards: unified-trainer export runs/finetune OUT --format hf, or peft

model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct   # a Hub name or a folder; the tokenizer comes along
  lora: {rank: 8, alpha: 16}                        # null trains all weights; then lower the rate to 2e-5

data:
  train: train.jsonl        # rows such as {"question": "...", "answer": "..."}
  prompt_field: question    # for whole chats, put `content_field: messages` in the place of these two
  response_field: answer    # only replies count in the loss
  validation_fraction: 0.05
  seq_len: 512              # longer examples are dropped, and counted

optimizer:
  learning_rate: 2e-4
  warmup_steps: 5

training:
  epochs: 1                 # or max_steps
  batch_size: 2             # rows in one update; each is packed with examples
  micro_batch_size: 1       # rows at a time; it saves memory and changes no result
  log_interval: 5

evaluation:
  eval_steps: 50

checkpoint:
  save_steps: 50
  save_total_limit: 3       # the newest and the best always stay
