# Train a chat model on its own answers and their rewards, with GRPO and LoRA. It needs the hf extra.
# Any field can be overridden after the file's name, as in `data.train=mine.jsonl`.
backend: auto               # jax, torch, lightning or mlx; it may change whenever the run is continued
output_dir: runs/grpo

model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct   # or an earlier run, as in runs/dpo
  lora: {rank: 8, alpha: 16}                        # null trains all weights; then lower the rate to 1e-6

objective:
  type: grpo
  rewards:                  # their weighted sum counts
    - last_number           # 1 if the last number is that of the record's `answer`; or exact_match
    # - {pattern: '\\boxed\{.+\}', weight: 0.2}
    # - my_rewards:brevity  # your function: brevity(prompts, completions, **columns) gives a score for each
  num_generations: 8        # completions for each prompt
  max_tokens: 256
  temperature: 1.0
  beta: 0.0                 # the weight of the KL divergence from the model at step 0

data:
  train: prompts.jsonl      # a `prompt` or `question`, as a text or messages; rewards get the other columns
  validation_fraction: 0.05
  # prompt_field: problem
  # response_field: solution

optimizer:
  learning_rate: 1e-5
  warmup_steps: 5
  schedule: constant

training:
  epochs: 1                 # or max_steps
  batch_size: 4             # prompts in one update
  micro_batch_size: 8       # completions at a time; it saves memory and changes no result
  log_interval: 1           # also writes two completions to eval_samples.jsonl. Read them: rewards get gamed

evaluation:
  eval_steps: 50            # logs eval_reward, from one completion for each held-out prompt
  score_at_start: true

checkpoint:
  save_steps: 10
  save_total_limit: 3       # the newest and the best always stay
