"""An optimizer based on Muon (Jordan et al., 2024), for the built-in convolutional networks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.optim import Optimizer
from torch.optim.adam import adam

BLOCK_ROWS = 128  # a fixed number of filters per block keeps the cost per weight independent of width
NEWTON_SCHULZ_STEPS = 3
EPSILON = 1e-12


class Muon(Optimizer):
    """Orthogonalized steps for convolutions between hidden layers, and Adam for all other parameters.

    An orthogonalized step has a root mean square of `lr`, so learning rates are comparable to Adam's.
    A parameter group with `orthogonal` set gets such steps for all of its matrices.
    """

    def __init__(self, parameters: Iterable[Any], lr: float, betas: tuple[float, float]) -> None:
        # `fused` also makes `load_state_dict` move the step counts to the parameters' device.
        super().__init__(parameters, {"lr": lr, "betas": betas, "fused": True})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            adam_parameters = []
            for parameter in parameters:
                if group.get("orthogonal") or _is_hidden_convolution(parameter):
                    self._apply_orthogonal_step(parameter, group["lr"], group["betas"][0])
                else:
                    adam_parameters.append(parameter)
            self._apply_adam_step(adam_parameters, group["lr"], group["betas"])

    def _apply_orthogonal_step(self, parameter: Tensor, lr: float, momentum: float) -> None:
        direction = parameter.grad
        assert direction is not None
        if momentum:
            state = self.state[parameter]
            if not state:
                state["mean"] = torch.zeros_like(parameter)
            direction = direction.lerp(state["mean"].lerp_(direction, 1 - momentum), momentum)  # Nesterov
        filters = direction.movedim(1, -1)  # channels last, so that flattening copies nothing
        parameter.sub_(orthogonalize_matrix(filters.flatten(1), lr).view(filters.shape).movedim(-1, 1))

    def _apply_adam_step(self, parameters: list[Tensor], lr: float, betas: tuple[float, float]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["mean"], state["square"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
                state["step"] = parameter.new_zeros(())
        adam(
            parameters,
            grads=[parameter.grad for parameter in parameters if parameter.grad is not None],
            exp_avgs=[state["mean"] for state in states],
            exp_avg_sqs=[state["square"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            lr=lr,
            beta1=betas[0],
            beta2=betas[1],
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
            fused=self.defaults["fused"],
        )


def orthogonalize_matrix(matrix: Tensor, rms: float = 1.0) -> Tensor:
    """Approximately equalize the singular values of `matrix`, and scale it to a root mean square of `rms`."""
    row_count, column_count = matrix.shape
    block_rows = min(row_count, BLOCK_ROWS)
    padded = pad(matrix, (0, 0, 0, -row_count % block_rows)) if row_count % block_rows else matrix
    blocks = padded.reshape(-1, block_rows, column_count) / (matrix.norm() + EPSILON)
    # Iterating on the small Gram matrix needs only two products with the wide matrix.
    gram = blocks @ blocks.mT
    gram /= gram.norm(dim=(1, 2), keepdim=True) + EPSILON
    whitener = _compute_newton_schulz_factor(gram)
    factor = whitener
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = factor @ gram @ factor
        factor = _compute_newton_schulz_factor(gram)
        whitener = factor @ whitener
    result: Tensor = (whitener @ blocks).flatten(0, 1)[:row_count]
    return result.mul_(rms * result.numel() ** 0.5 / (result.norm() + EPSILON))


def _compute_newton_schulz_factor(gram: Tensor) -> Tensor:
    """Muon's polynomial, which multiplies small singular values by 3.4 and leaves large ones near one."""
    factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal(dim1=1, dim2=2).add_(3.4445)
    return factor


def _is_hidden_convolution(parameter: Tensor) -> bool:
    return parameter.ndim == 4 and min(parameter.shape[:2]) > 3  # an image has at most three channels
