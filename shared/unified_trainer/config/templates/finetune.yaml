# Fine-tune a chat model with LoRA. It needs the hf extra, and downloads the model.
# Any field can be overridden after the file's name, as in `data.train=mine.jsonl`.
backend: auto               # jax, torch, lightning or mlx; it may change whenever the run is continued
output_dir: runs/finetune   # afterwards: unified-trainer export runs/finetune OUT --format hf, or peft

model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct   # a Hub name or a folder; the tokenizer comes along
  lora: {rank: 8, alpha: 16}                        # null trains all weights; then lower the rate to 2e-5

data:
  train: train.jsonl        # chats, ShareGPT, Alpaca, prompt and completion, question and answer, or token ids
  validation_fraction: 0.05
  # `unified-trainer data finetune.yaml` shows what is read and trained on. Other columns need naming:
  # prompt_template: "{title}\n\n{body}"
  # response_field: summary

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
