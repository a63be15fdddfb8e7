"""Simple preference optimisation (Meng et al., 2024): the reward is an answer's mean log-probability."""

from dataclasses import dataclass

import torch.nn.functional as F

from litlora.objectives.objective import Answers, Losses, Objective, preference_metrics


@dataclass(frozen=True)
class SimPO(Objective):
    beta: float = 2.0
    gamma: float = 0.5

    data = "pairs"
    rate_factor = 0.05
    cross_entropy = "chosen_nll"

    def loss(self, answers: Answers) -> Losses:
        chosen, rejected = answers.pairs()
        metrics = preference_metrics(chosen, self.beta * chosen.mean_log_prob, self.beta * rejected.mean_log_prob)
        return -F.logsigmoid(metrics["margin"] - self.gamma), metrics
