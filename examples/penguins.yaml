# Three models on the same four folds. The table is Palmer Penguins, or any with a column `species`.
output_dir: runs/penguins
data: {path: penguins.csv, target: species, groups: [], n_folds: 4}
models: [mlp, logistic, random_forest]
trainer: {seed: 42}
