"""Group relative policy optimisation (Shao et al., 2024), as a mean over a step's tokens: TRL's default, `dapo`."""

from dataclasses import dataclass

from litlora.objectives.objective import Answers, Losses, Objective


@dataclass(frozen=True)
class GRPO(Objective):
    beta: float = 0.0

    data = "prompts"
    mean_over = "tokens"
    rate_factor = 0.2
    cross_entropy = "sample_nll"

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

    @property
    def learns_only_from_advantages(self) -> bool:
        return not self.uses_reference and type(self).loss is GRPO.loss  # A subclass may add other terms.

    def loss(self, answers: Answers) -> Losses:
        # Each sample is trained on once, by the weights that wrote it. So this is 1, and there is nothing to clip.
        ratio = (answers.log_probs - answers.log_probs.detach()).exp() * answers.mask
        per_token, metrics = -answers.columns["advantage"], {"sample_nll": -answers.mean_log_prob}
        if self.uses_reference:
            gap = answers.reference - answers.log_probs
            kl = gap.expm1() - gap
            per_token, metrics["kl"] = per_token + self.beta * kl, kl.sum(1) / answers.length
        return (ratio * per_token).sum(1), metrics
