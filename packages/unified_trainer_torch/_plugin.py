from unified_trainer.backends import Backend

BACKEND = Backend(
    "torch",
    "unified_trainer_torch.backend",
    requires=("torch",),
    preference=lambda: 30,
    runs_transformers=True,
    sharded_optimizers=("adamw", "sgd"),
)
