from unified_trainer.backends import Backend

BACKEND = Backend(
    "lightning",
    "unified_trainer_lightning.backend",
    requires=("torch", "lightning"),
    preference=lambda: 0,
    code_of="torch",
    runs_transformers=True,
    sharded_optimizers=("adamw", "sgd"),
)
