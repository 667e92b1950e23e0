"""Implements a Muon optimizer that orthogonalizes all matrices of one shape in one batch.

A LoRA adapter has hundreds of small matrices in a few shapes. PyTorch's Muon processes them one at a time and in
bfloat16, which takes about a second per step on a CPU without that type.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import override

import torch

_MOMENTUM = 0.9
# With this root mean square of an update, Muon takes the same learning rates as AdamW.
_UPDATE_RMS = 0.2


class BatchedMuon(torch.optim.Muon):  # type: ignore[misc]
    """PyTorch's Muon with Nesterov momentum and without weight decay. The two have the same state dictionary."""

    def __init__(self, parameters: Iterable[torch.Tensor], learning_rate: float) -> None:
        super().__init__(parameters, learning_rate, weight_decay=0, momentum=_MOMENTUM, adjust_lr_fn="match_rms_adamw")

    @override
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            parameters_by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameters_by_shape[parameter.shape].append(parameter)
            for shape, parameters in parameters_by_shape.items():
                directions = torch.stack([self._update_momentum(parameter) for parameter in parameters])
                updates = _orthogonalize_matrices(directions, group["ns_coefficients"], group["ns_steps"], group["eps"])
                step_size = group["lr"] * _UPDATE_RMS * math.sqrt(max(shape))
                for parameter, update in zip(parameters, updates, strict=True):
                    parameter.detach().sub_(update, alpha=step_size)

    def _update_momentum(self, parameter: torch.Tensor) -> torch.Tensor:
        """Add the gradient of `parameter` to its momentum, and return the Nesterov direction."""
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return parameter.grad.lerp(state["momentum_buffer"].lerp_(parameter.grad, 1 - _MOMENTUM), _MOMENTUM)


def _orthogonalize_matrices(
    matrices: torch.Tensor, coefficients: tuple[float, float, float], iteration_count: int, min_norm: float
) -> torch.Tensor:
    """Move the singular values of each matrix toward 1 by a quintic Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # The Gram matrix of the shorter side is smaller.
        return _orthogonalize_matrices(matrices.mT, coefficients, iteration_count, min_norm).mT
    linear, cubic, quintic = coefficients
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=min_norm)
    for _ in range(iteration_count):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices
