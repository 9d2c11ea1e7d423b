"""Distillation: KL(teacher‖student) at each of the data's own targets."""

from dataclasses import dataclass

from unified_trainer.config.objective import DistillConfig
from unified_trainer.engine.objective import Chunk, Namespace, TokenValues
from unified_trainer.evaluation.losses import CROSS_ENTROPY
from unified_trainer.objectives.tokens import TokenObjective


@dataclass(frozen=True)
class Distillation(TokenObjective):
    """Trains the student's distribution at each target toward the teacher's."""

    settings: DistillConfig

    def per_token(self, xp: Namespace, chunk: Chunk) -> TokenValues:
        temperature, weight = self.settings.temperature, self.settings.next_token_weight
        log_probs = student = xp.log_softmax(chunk.logits)
        # Two models with one tokenizer may pad their heads to different sizes.
        ids = min(chunk.logits.shape[1], chunk.teacher_logits.shape[1])
        if temperature != 1 or ids < chunk.logits.shape[1]:
            student = xp.log_softmax(chunk.logits[:, :ids] / temperature)
        teacher = xp.log_softmax(chunk.teacher_logits[:, :ids] / temperature)
        kl = xp.total(xp.exp(teacher) * (teacher - student))
        cross_entropy = -xp.take(log_probs, chunk.labels)
        loss = kl + weight * cross_entropy if weight else kl
        return TokenValues(loss, {"kl": kl, CROSS_ENTROPY: cross_entropy})
