"""Records a time loop on a CUDA card as a graph, so that later batches cost one launch in place of hundreds."""

from collections.abc import Callable

import torch
from torch import Tensor


class Replay:
    """A pure function of one tensor that never waits for the host. It serves one thread.

    The first call runs as usual, which also fills the function's caches. A second call of that shape is recorded.
    Other shapes, other devices and calls that autograd follows always run as usual.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self._shape: torch.Size | None = None
        self._recorded: tuple[Tensor, torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, given: Tensor) -> Tensor:
        if given.shape != self._shape:
            result = self.function(given)
            if self._shape is None and given.is_cuda and not result.requires_grad:
                self._shape = given.shape
            return result
        with torch.cuda.device(given.device):
            if self._recorded is None:
                held, graph = given.clone(), torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    self._recorded = held, graph, self.function(held)
            held, graph, result = self._recorded
            held.copy_(given)
            graph.replay()
        return result.clone()
