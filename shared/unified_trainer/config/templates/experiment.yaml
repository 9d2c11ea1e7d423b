# Compare models on a table, by cross-validation. It needs the lightning extra.
# Any field can be overridden after the file's name, as in `data.path=mine.csv data.target=price`.
output_dir: runs/experiment   # the same command continues it, and skips what is finished

data:
  path: table.csv             # or TSV, Parquet, JSONL or xlsx
  target: label               # the column to predict; its values decide the task
  groups: []                  # columns such as a subject, none of whose values may be in two splits
  drop: []                    # columns that are no features
  n_folds: 4

models: [mlp, logistic, random_forest]   # for a number as the target, put linear in the place of logistic
baseline: random_forest                  # the others get their difference from it, with an interval

trainer:
  seed: 42
