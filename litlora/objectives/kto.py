"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), on single answers that are labelled good or bad."""

import math
from dataclasses import dataclass

import torch

from litlora.objectives.objective import Answers, Losses, Objective


@dataclass(frozen=True)
class KTO(Objective):
    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    data = "labelled"
    uses_reference = True
    rate_factor = 0.1
    cross_entropy = "chosen_nll"

    def loss(self, answers: Answers) -> Losses:
        is_good, kl, reward = answers.value("desirable") > 0, answers.value("kl"), self.beta * answers.log_ratio
        margin = (reward - self.beta * kl) * torch.where(is_good, 1, -1)
        metrics = {
            "accuracy": margin > 0,
            "margin": margin,
            "chosen_reward": reward.where(is_good, math.nan),
            "rejected_reward": reward.where(~is_good, math.nan),
            "chosen_nll": -answers.mean_log_prob.where(is_good, math.nan),
            "kl": kl,
        }
        return torch.where(is_good, self.desirable_weight, self.undesirable_weight) * (-margin).sigmoid(), metrics
