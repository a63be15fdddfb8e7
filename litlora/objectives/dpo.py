"""Direct preference optimisation (Rafailov et al., 2023)."""

from dataclasses import dataclass

import torch.nn.functional as F

from litlora.objectives.objective import Answers, Losses, Objective, preference_metrics


@dataclass(frozen=True)
class DPO(Objective):
    beta: float = 0.1
    sft_weight: float = 0.0

    data = "pairs"
    uses_reference = True
    rate_factor = 0.1
    cross_entropy = "chosen_nll"

    def loss(self, answers: Answers) -> Losses:
        chosen, rejected = answers.pairs()
        metrics = preference_metrics(chosen, self.beta * chosen.log_ratio, self.beta * rejected.log_ratio)
        supervised = -chosen.log_prob / chosen.value("mean_chosen_tokens")  # Its mean over pairs is one over tokens.
        return self.sft_weight * supervised - F.logsigmoid(metrics["margin"]), metrics
