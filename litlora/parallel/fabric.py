"""One rank's Fabric, its device mesh, and the collectives that are not FSDP's."""

import os
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.accelerators import CUDAAccelerator
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from litlora.parallel.devices import Devices
from litlora.parallel.gpus import disable_nvml_cuda_check
from litlora.parallel.launch import QUIET_SENDS
from litlora.parallel.network import loopback_interface, shared_interface
from litlora.parallel.watchdog import PATIENCE

# Torch 2.13 warns of the older names, and 2.11 has no others.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

Value = TypeVar("Value")
Model = TypeVar("Model", bound=nn.Module)


class Ranks:
    """This process's place among the ranks: `count` is the world size, and `index` its global rank."""

    def __init__(self, devices: Devices) -> None:
        self.count = devices.ranks
        if devices.type == "cpu":
            disable_nvml_cuda_check()
        strategy: Any = "auto"
        if self.count > 1:
            # The plan needs the ranks' free memory, so `setup_module` brings the function only after they have started.
            strategy = ModelParallelStrategy(
                lambda model, mesh: self._parallelize(model), data_parallel_size=self.count, tensor_parallel_size=1
            )
        # Named, or Fabric would take a SLURM job that we merely run inside for the thing that started our ranks.
        environment = _ENVIRONMENTS[devices.launcher]()
        if devices.launcher is None and self.count == 1:
            environment.set_global_rank(0)  # With an inherited RANK or SLURM_PROCID, loggers would write nothing.
        elif devices.launcher and self.count > 1 and not dist.is_initialized():
            os.environ.setdefault(QUIET_SENDS, "0")
            self._choose_interface(environment, devices)
        # Fabric's other precisions would cast the adapters too. The model sets its own dtypes.
        self.fabric = Fabric(
            accelerator=_QuietCUDA() if devices.type == "cuda" else devices.type,
            devices=devices.count,
            num_nodes=devices.nodes,
            strategy=strategy,
            precision="32-true",
            plugins=[environment],
        )
        self.fabric.launch()
        self.index, self.device = self.fabric.global_rank, self.fabric.device
        if self.count > 1:
            self._cpu_group = dist.new_group(backend="gloo")
            # Kept for reuse, since each of NCCL's groups takes memory on the device, and a sweep asks again.
            self._meshes: dict[int, DeviceMesh] = {}
            self._subgroups: dict[object, dist.ProcessGroup | None] = {(tuple(range(self.count)),): dist.group.WORLD}

    def setup_module(self, model: Model, parallelize: Callable[[Model], Model]) -> nn.Module:
        """Fabric calls `parallelize` as its strategy's `parallelize_fn`. With one device there is no such strategy."""
        self._parallelize: Callable[[Any], Any] = parallelize
        try:
            if not isinstance(self.fabric.strategy, ModelParallelStrategy):
                model = parallelize(model)
            return self.fabric.setup_module(model, move_to_device=False)
        finally:
            del self._parallelize  # It would keep the model's memory for as long as the ranks live.

    def mesh(self, shard_ranks: int) -> DeviceMesh:
        """Under HSDP, neighbouring ranks share a replica, so that all-gathers stay inside a machine."""
        if shard_ranks in self._meshes:
            return self._meshes[shard_ranks]
        if shard_ranks == self.count:
            mesh = self.fabric.strategy.device_mesh["data_parallel"]  # type: ignore[attr-defined]
        else:
            shape = (self.count // shard_ranks, shard_ranks)
            mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("replicate", "shard"))
        for group in mesh.get_all_groups():
            set_timeout(PATIENCE, group)
        self._meshes[shard_ranks] = mesh
        return mesh

    def subgroup(self, groups: Iterable[Iterable[int]]) -> dist.ProcessGroup | None:
        """Every rank names the same division of all ranks, and gets the group that it is in."""
        key = tuple(map(tuple, groups))
        if key not in self._subgroups:
            own = self._subgroups[key] = dist.new_subgroups_by_enumeration(list(map(list, key)), PATIENCE)[0]
            # NCCL needs a collective of all its ranks before two of them may send to each other.
            dist.all_reduce(torch.zeros(1, device=self.device), group=own)
        return self._subgroups[key]

    def connect(self) -> None:
        """Call this under a `Watchdog`, which from here on takes the place of the backend's timeout.

        NCCL would abort any rank that waited 10 minutes, even for a slow load. It also takes its buffers at the first
        collective, which had better come before free memory is measured.
        """
        if self.count > 1:
            for group in (None, self._cpu_group):
                set_timeout(PATIENCE, group)
        self.all_reduce_(torch.zeros(1, device=self.device))
        self.wait_for_device()

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value of a Python object, pickled and sent between the CPUs by `all_gather_object`.

        This is how ranks agree on things. It is not FSDP's all-gather, and it waits for no device.
        """
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def send_tensors(self, named: Iterable[tuple[str, Tensor]], rank: int) -> None:
        """CPU tensors, to a rank that calls `receive_tensors`."""
        for name, tensor in named:
            dist.send_object_list([(name, tensor.shape, tensor.dtype)], rank, self._cpu_group)
            dist.send(tensor.contiguous(), rank, self._cpu_group)
        dist.send_object_list([None], rank, self._cpu_group)

    def receive_tensors(self, rank: int) -> Iterator[tuple[str, Tensor]]:
        while True:
            header: list[Any] = [None]
            dist.recv_object_list(header, rank, self._cpu_group)
            if header[0] is None:
                return
            name, shape, dtype = header[0]
            dist.recv(tensor := torch.empty(shape, dtype=dtype), rank, self._cpu_group)
            yield name, tensor

    def barrier(self) -> None:
        """Of the CPUs. Fabric's would wait for the devices too."""
        self.gather(None)

    def wait_for_device(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def _choose_interface(self, environment: Any, devices: Devices) -> None:
        interface = loopback_interface()
        if devices.nodes > 1:
            rank, host = environment.global_rank(), environment.main_address
            os.environ["MASTER_PORT"] = str(environment.main_port)
            # Under srun it is rank 0 that serves the store, for as long as it holds this.
            self._store = next(dist.rendezvous("env://", rank, self.count))[0]
            interface = shared_interface(self._store, rank, self.count, host)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def set_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
    """Private before torch 2.14, which warns of the private name."""
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout, group)


class _QuietCUDA(CUDAAccelerator):
    """Without the advice to turn on TF32, which would round the matmuls that we keep in float32 on purpose."""

    def setup_device(self, device: torch.device) -> None:
        torch.cuda.set_device(device)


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
