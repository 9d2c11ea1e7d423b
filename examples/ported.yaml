# One small convolutional network, written by hand for each framework. `parity` proves the ports.
output_dir: runs/ported
model:
  type: custom
  args: {channels: 8}
  custom:
    data: examples.ported.data:digits
    torch:
      model: examples.ported.for_torch:Net
      loss: examples.ported.for_torch:loss
    jax:
      model: examples.ported.for_jax:Net
      loss: examples.ported.for_jax:loss
      names: {classifier: head}
    mlx:
      model: examples.ported.for_mlx:Net
      loss: examples.ported.for_mlx:loss
data:
  validation_fraction: 0.2
  dataflow: {collate: {x: image, y: label}}
optimizer: {learning_rate: 1e-2, warmup_steps: 10}
training: {max_steps: 90, batch_size: 32}
evaluation: {eval_steps: 30, metric_for_best_model: accuracy}
