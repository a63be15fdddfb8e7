"""Odds ratio preference optimisation (Hong et al., 2024): a supervised loss, plus a penalty on the rejected answer."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from litlora.objectives.objective import Answers, Losses, Objective, preference_metrics

_NEARLY_CERTAIN = -1e-7  # A log-probability of 0 has infinite odds.


@dataclass(frozen=True)
class ORPO(Objective):
    beta: float = 0.1

    data = "pairs"
    scores_prompts = True  # As in TRL, the supervised loss covers the prompt too.
    rate_factor = 0.5
    cross_entropy = "chosen_nll"

    def loss(self, answers: Answers) -> Losses:
        chosen, rejected = answers.pairs()
        supervised = -(chosen.prompt_log_probs.sum(1) + chosen.log_prob) / chosen.value("mean_chosen_tokens")
        odds_ratio = _log_odds(chosen.mean_log_prob) - _log_odds(rejected.mean_log_prob)
        metrics = preference_metrics(chosen, self.beta * chosen.mean_log_prob, self.beta * rejected.mean_log_prob)
        return supervised - self.beta * F.logsigmoid(odds_ratio), metrics


def _log_odds(log_prob: Tensor) -> Tensor:
    return log_prob - (-log_prob.clamp(max=_NEARLY_CERTAIN).expm1()).log()
