from unified_trainer.cli.generate import print_sample
from unified_trainer.cli.options import Overrides
from unified_trainer.cli.train import summary
from unified_trainer.jobs.demo import PROMPT, prepare_demo
from unified_trainer.jobs.generate import generate
from unified_trainer.jobs.train import train
from unified_trainer.utils.terminal import show


def command(overrides: Overrides = None) -> None:
    """Train a small model on Python's reference manual, and print a sample."""
    config = prepare_demo(overrides or [])
    result = train(config)
    show(summary(result, config))
    pieces = generate(
        result.checkpoint, PROMPT, max_tokens=300, temperature=0.7, seed=config.seed, backend=config.backend
    )
    print_sample(PROMPT, pieces)
