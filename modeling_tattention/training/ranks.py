"""What the ranks of a run must agree on, such as its time and a signal to stop."""

import torch
import torch.distributed as dist


class Agreement:
    """Finds the largest of the ranks' numbers, from host to host, so that no step waits for a GPU."""

    def __init__(self, world_size: int) -> None:
        self.is_alone = world_size == 1
        self.group = None if self.is_alone or dist.get_backend() == "gloo" else dist.new_group(backend="gloo")

    def largest(self, number: float) -> float:
        if self.is_alone:
            return number
        dist.all_reduce(agreed := torch.tensor(number, dtype=torch.float64), dist.ReduceOp.MAX, self.group)
        return float(agreed)
