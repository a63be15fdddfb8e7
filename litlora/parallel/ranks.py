"""One rank's view of the run: its Fabric, and the ways in which ranks agree."""

import os
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout

from litlora.parallel.devices import Devices

Value = TypeVar("Value")
# `train.hang_timeout` says when a run hangs. NCCL would abort any rank that waited 10 minutes, even for a slow load.
_PATIENCE = timedelta(days=7)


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
        if self.count > 1:
            self._hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)
            _set_pg_timeout(_PATIENCE)

    def mesh(self, shard_ranks: int) -> DeviceMesh:
        """Neighbouring ranks share a copy of the model, so that a machine's gathers stay inside it."""
        if shard_ranks == self.count:
            mesh = self.fabric.strategy.device_mesh["data_parallel"]  # type: ignore[attr-defined]
        else:
            shape = (self.count // shard_ranks, shard_ranks)
            mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("copy", "shard"))
        for group in mesh.get_all_groups():
            _set_pg_timeout(_PATIENCE, group)
        return mesh

    def connect(self) -> None:
        """NCCL takes its buffers at the first exchange, which had better come before free memory is measured."""
        self.sum_(torch.zeros(1, device=self.device))
        self.wait_for_device()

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
