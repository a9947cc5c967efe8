"""# SHIM: use `parallel.ParallelState`."""

import torch

from outgrow import devices
from outgrow.comm import Mesh
from outgrow.parallel.state import ParallelState


class Team(ParallelState):
    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh, torch.device("cpu"))

    def adopt(self, model: torch.nn.Module, device: torch.device) -> None:
        self.replicas.overlaps |= devices.is_gpu(device) and self.dp.size > 1
