"""What the ranks of a run must agree on, such as its time and a signal to stop."""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator


class Agreement:
    """Finds the largest of the ranks' numbers. On one machine they go from host to host, so no step waits for a GPU.

    Between machines they go through the devices, since only that connection is known to work.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator, self.hosts = accelerator, None
        is_local = os.environ.get("LOCAL_WORLD_SIZE") == str(accelerator.num_processes)
        if accelerator.num_processes > 1 and is_local and dist.is_initialized() and dist.is_gloo_available():
            self.hosts = dist.new_group(backend="gloo")

    def largest(self, number: float) -> float:
        if self.accelerator.num_processes == 1:
            return number
        if self.hosts is None:
            return float(self.accelerator.gather(torch.tensor([number], device=self.accelerator.device)).max())
        dist.all_reduce(agreed := torch.tensor([number]), dist.ReduceOp.MAX, self.hosts)
        return float(agreed)
