from unified_trainer.backends import Backend

BACKEND = Backend("torch", "unified_trainer_torch.backend", requires=("torch",), preference=lambda: 30)
