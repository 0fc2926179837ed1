"""SaLSa for the PyTorch loop of the concepts recipe, in place and with PyTorch's multi-tensor kernels."""

from collections.abc import Callable

import torch
from torch import Tensor


class Salsa:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.first, self.second = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
        self.steps, self.since_search = 0, 100
        self.size, self.decrease, self.slope, self.fast, self.slow = 1.0, 0.0, 0.0, 1e-8, 1e-8

    def step(self, closure: Callable[[], Tensor]) -> None:
        loss = closure()
        grads = torch.autograd.grad(loss, self.parameters)
        with torch.no_grad():
            self._update(loss.item(), list(grads), closure)

    def _update(self, loss: float, grads: list[Tensor], closure: Callable[[], Tensor]) -> None:
        self.steps, self.since_search = self.steps + 1, self.since_search + 1
        torch._foreach_lerp_(self.first, grads, 0.1)
        torch._foreach_mul_(self.second, 0.999)
        torch._foreach_addcmul_(self.second, grads, grads, 0.001)
        divisor = torch._foreach_div(self.second, 1 - 0.999 ** (self.steps + 1))
        torch._foreach_sqrt_(divisor)
        torch._foreach_add_(divisor, 1e-8)

        def with_momentum(size: float) -> None:
            torch._foreach_addcdiv_(self.parameters, self.first, divisor, -size / (1 - 0.9 ** (self.steps + 1)))

        size, drift = 1.1 * self.size, max(self.fast / self.slow, self.slow / self.fast)
        if self.steps >= 10 and self.since_search < min(10, 1 / (drift - 1 + 1e-8)):
            return with_momentum(size)
        direction = torch._foreach_div(grads, divisor)
        slope = sum(torch.dot(g.ravel(), d.ravel()).item() for g, d in zip(grads, direction, strict=True))
        self.since_search, self.slope = 0, 0.9 * self.slope + 0.1 * slope
        if self.slope < 1e-8 or loss < 1e-8:
            size = self.size
            with_momentum(size)
        else:
            size = self._search(loss, size, direction, closure)
        self.size, self.fast, self.slow = size, 0.9 * self.fast + 0.1 * size, 0.99 * self.slow + 0.01 * size

    def _search(self, loss: float, size: float, direction: list[Tensor], closure: Callable[[], Tensor]) -> float:
        start = [p.clone() for p in self.parameters]
        for _ in range(100):
            for p, origin, d in zip(self.parameters, start, direction, strict=True):
                torch.add(origin, d, alpha=-size, out=p)
            if (fall := loss - closure().item()) == 0:
                return size
            if (smoothed := 0.9 * self.decrease + 0.1 * fall) >= 0.5 * size * self.slope:
                self.decrease = smoothed
                return size
            size *= 0.8
        torch._foreach_copy_(self.parameters, start)
        return size
