"""One rank's view of the run: its Fabric, and the ways in which ranks agree."""

import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from litlora.parallel.devices import Devices

Value = TypeVar("Value")


class _SlurmStep(SLURMEnvironment):
    """The tasks of this `srun`, which may use only some of the job's nodes, however their number was spelt."""

    def __init__(self) -> None:
        if nodes := os.environ.get("SLURM_STEP_NODELIST"):
            os.environ.setdefault("MASTER_ADDR", self.resolve_root_node_address(nodes))

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """`Devices` took both from the step."""


_ENVIRONMENTS: dict[str | None, Any] = {
    None: LightningEnvironment,
    "torchrun": TorchElasticEnvironment,
    "srun": _SlurmStep,
}


class Ranks:
    def __init__(self, devices: Devices) -> None:
        self.count = devices.ranks
        strategy: Any = "auto"
        if self.count > 1:
            # Models come to `setup_module` sharded and loaded already, so the strategy only has to build the mesh.
            strategy = ModelParallelStrategy(_as_it_is, data_parallel_size=self.count, tensor_parallel_size=1)
        # Named, or Fabric would take a SLURM job that we merely run inside for the thing that started our ranks.
        environment = _ENVIRONMENTS[devices.launcher]()
        # Fabric's other precisions would cast the adapters too. The model sets its own dtypes.
        self.fabric = Fabric(
            accelerator=devices.type,
            devices=devices.count,
            num_nodes=devices.nodes,
            strategy=strategy,
            precision="32-true",
            plugins=[environment],
        )
        self.fabric.launch()
        self.index, self.device = self.fabric.global_rank, self.fabric.device
        self._hosts = dist.new_group(backend="gloo") if self.count > 1 else None

    def mesh(self, shard_ranks: int) -> DeviceMesh:
        """Neighbouring ranks share a copy of the model, so that a machine's gathers stay inside it."""
        if shard_ranks == self.count:
            return self.fabric.strategy.device_mesh["data_parallel"]  # type: ignore[attr-defined]
        shape = (self.count // shard_ranks, shard_ranks)
        return init_device_mesh(self.device.type, shape, mesh_dim_names=("copy", "shard"))

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. It travels between the hosts, so nobody waits for a device."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def wait_for_device(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


def _as_it_is(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    return model
