"""Training on one batch: a full optimizer step, or gradient accumulation only."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradchord.config.errors import UserError
from gradchord.config.job import Precision
from gradchord.models.data import samplers
from gradchord.models.devices import keep_freed_memory
from gradchord.models.flat_model import FlatModel, OptimizerGroup, get_optimizer_parameters
from gradchord.models.recipe import Batch

AUTOCAST_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Trainer:
    def __init__(self, flat_model: FlatModel, precision: Precision) -> None:
        self.flat_model = flat_model
        self.optimizers = OptimizerGroup(flat_model)
        self._micro_batch_count = 1
        self._dtype = AUTOCAST_DTYPES[precision]
        self._scaler = self._create_scaler()
        flat_model.model.train()
        keep_freed_memory()

    def set_micro_batch_count(self, count: int) -> None:
        """Split each batch into `count` micro-batches, which reduces peak memory."""
        if count != self._micro_batch_count:
            self._micro_batch_count = count
            self._scaler = self._create_scaler()  # the previous scaler may have been interrupted mid-step

    def step(self, stored_inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Step each optimizer in turn on its own loss, and return the losses."""
        self.flat_model.bind_gradients(None)
        losses = self._run_backward(stored_inputs, targets, weight=1.0, step=True)
        self._scaler.update()
        return losses

    def accumulate_gradients(self, stored_inputs: Tensor, targets: Tensor, weight: int) -> dict[str, Tensor]:
        """Accumulate the batch's gradients, scaled by `weight`, and return the losses."""
        return self._run_backward(stored_inputs, targets, weight, step=False)

    @torch.no_grad()
    def select_samples(self, batch: Batch, sampler: str, progress: float) -> Batch:
        """Return the subset of `batch` that `sampler` selects for training."""
        if (fraction := samplers.get_training_fraction(sampler, progress)) == 1:
            return batch
        flat_model, (stored_inputs, targets) = self.flat_model, batch
        inputs = flat_model.recipe.data.to_inputs(stored_inputs, flat_model.device)
        try:
            with self._create_autocast():
                losses = flat_model.recipe.sample_losses(
                    flat_model.model.eval(), inputs, targets.to(flat_model.device)
                )
        finally:
            flat_model.model.train()
        indices = samplers.select_by_loss(sampler, losses, fraction).cpu()
        return stored_inputs[indices], targets[indices]

    def _create_autocast(self) -> torch.autocast:
        return torch.autocast(self.flat_model.device.type, self._dtype, enabled=self._dtype is not None)

    def _run_backward(
        self, stored_inputs: Tensor, targets: Tensor, weight: float, *, step: bool
    ) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        count = max(1, min(self._micro_batch_count, len(stored_inputs) // 2))  # BatchNorm needs two samples
        micro_batches = zip(stored_inputs.tensor_split(count), targets.tensor_split(count), strict=True)
        for index, micro_batch in enumerate(micro_batches):
            fraction = len(micro_batch[0]) / len(stored_inputs)
            for name, loss, optimizer in self._iter_losses(*micro_batch):
                trainable = [
                    parameter for parameter in get_optimizer_parameters(optimizer) if parameter.requires_grad
                ]
                self._scaler.scale(loss * (weight * fraction)).backward(inputs=trainable)
                if step and index == count - 1:
                    self._scaler.unscale_(optimizer)
                    self.optimizers.clip_gradients(optimizer)
                    self._scaler.step(optimizer)
                losses[name] = losses.get(name, 0) + loss.detach() * fraction
        return losses

    def _create_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.flat_model.device.type, 1024, enabled=self._dtype == torch.float16)

    def _iter_losses(self, stored_inputs: Tensor, targets: Tensor) -> Iterator[tuple[str, Tensor, Optimizer]]:
        flat_model = self.flat_model
        inputs = flat_model.recipe.data.to_inputs(stored_inputs, flat_model.device)
        losses = flat_model.recipe.losses(flat_model.model, inputs, targets.to(flat_model.device))
        while True:
            # Autocast ends before each step, which drops its cached copies of the old weights.
            with self._create_autocast():
                named_loss = next(losses, None)
            if named_loss is None:
                return
            name, loss = named_loss
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise UserError("model: a loss should be a tensor of one number, the mean over the batch.")
            yield name, loss, self.optimizers.by_loss[name]
