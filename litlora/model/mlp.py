"""A block's MLP: a dense one, or a mixture of experts with or without a dense one beside it."""

from dataclasses import replace

from torch import Tensor, nn

from litlora.model.config import BlockConfig, Dtypes, ExpertsConfig, GPTConfig, LoRAConfig
from litlora.model.experts import ExpertLinear, Routing
from litlora.model.layers import Activation, Norm, small_linear
from litlora.model.lora import FusedLinear, LoRALinear, frozen
from litlora.ops.grouped_matmul import permute, unpermute


class MLP(nn.Module):
    """The base class of `Block`, which says why it is not a child."""

    gate_up: LoRALinear
    down: LoRALinear

    def _add_mlp(
        self, config: GPTConfig, block: BlockConfig, lora: LoRAConfig, dtypes: Dtypes, only_added: bool
    ) -> None:
        """`only_added` says that the backward pass needs nothing that is computed from the MLP's result."""
        self._experts = experts = block.experts
        self.activation = Activation(config, experts is not None and experts.interleaved)
        if experts is None:
            self.gate_up, self.down = _dense("", block.mlp_width, config, lora, dtypes, only_added)
            return
        self.router = small_linear(config.width, {"router": experts.count}, lora, dtypes, experts.bias)
        self.routing = Routing(experts)
        self.gate_up, self.down = _experts(experts, config, lora, dtypes, only_added)
        if experts.shared_width:
            lora = lora.choosing(shared_gate="gate", shared_up="up", shared_down="down")
            gate_up, down = _dense("shared_", experts.shared_width, config, lora, dtypes, only_added)
            self.shared_gate_up = gate_up
            if experts.shared_gate:
                self.shared_scale = small_linear(config.width, {"shared_scale": 1}, lora, dtypes)
            self.shared_down = down
        if experts.own_norms:
            self.router_norm = Norm(config.width, config, dtypes, kind="weightless_rms")
            self.router_scale = frozen(config.width, dtype=dtypes.weights)
            self.expert_scales = frozen(experts.count, dtype=dtypes.weights)
            self.experts_norm = Norm(config.width, config, dtypes)
            self.experts_down_norm = Norm(config.width, config, dtypes, ends_branch=True)
            self.shared_down_norm = Norm(config.width, config, dtypes, ends_branch=True)

    def _mlp(self, x: Tensor, unnormed: Tensor, dropout_keys: Tensor | None) -> Tensor:
        if self._experts is None:
            return self.down(self.activation(self.gate_up(x, dropout_keys)), dropout_keys)
        if self._experts.own_norms:
            scored = self.router_norm(unnormed) * self.router_scale.to(x.dtype) * x.shape[1] ** -0.5
            routed = self._routed(self.experts_norm(unnormed), scored, dropout_keys, self.expert_scales)
            return self.experts_down_norm(routed) + self.shared_down_norm(self._shared(x, dropout_keys))
        routed = self._routed(x, x, dropout_keys)
        return routed + self._shared(x, dropout_keys) if self._experts.shared_width else routed

    def _routed(
        self, x: Tensor, scored: Tensor, dropout_keys: Tensor | None, expert_scales: Tensor | None = None
    ) -> Tensor:
        tokens, places, bounds, shares = self.routing(self.router(scored, dropout_keys), expert_scales)
        dropout_keys = None if dropout_keys is None else dropout_keys[tokens]
        # The routing weights apply before `down`, so that the backward pass does not need its result.
        hidden = self.activation(self.gate_up(permute(x, tokens, places), dropout_keys, bounds)) * shares
        return unpermute(self.down(hidden, dropout_keys, bounds, shares), tokens, places)

    def _shared(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        hidden = self.activation(self.shared_gate_up(x, dropout_keys))
        if self._experts is not None and self._experts.shared_gate:
            hidden = hidden * self.shared_scale(x, dropout_keys).sigmoid()
        return self.shared_down(hidden, dropout_keys)


def _dense(
    prefix: str, width: int, config: GPTConfig, lora: LoRAConfig, dtypes: Dtypes, only_added: bool
) -> tuple[LoRALinear, LoRALinear]:
    parts = {prefix + name: width for name in (("gate", "up") if config.gated_mlp else ("up",))}
    gate_up = (config.width, parts, config.mlp_bias, lora, dtypes)
    return (
        FusedLinear(*gate_up, "gate_up") if config.fused_gate_up else LoRALinear(*gate_up),
        LoRALinear(width, {f"{prefix}down": config.width}, config.mlp_bias, lora, dtypes, ends_block=only_added),
    )


def _experts(
    experts: ExpertsConfig, config: GPTConfig, lora: LoRAConfig, dtypes: Dtypes, only_added: bool
) -> tuple[ExpertLinear, ExpertLinear]:
    if lora.by_name:  # Or a dense block's `down` would choose the experts' too.
        lora = replace(lora, parts=frozenset(part for part in lora.parts if part.startswith("expert_")))
    lora = lora.choosing(gate_up="gate").choosing(gate_up="up")
    parts = {"gate_up": 2 * experts.width} if experts.stacked else dict.fromkeys(("gate", "up"), experts.width)
    return (
        ExpertLinear(config.width, parts, experts, lora, dtypes, bias=experts.bias),
        ExpertLinear(experts.width, {"down": config.width}, experts, lora, dtypes, only_added, bias=experts.bias),
    )
