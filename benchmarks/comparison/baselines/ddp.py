"""PyTorch's DistributedDataParallel on Gloo, with PowerSGD if the hyperparameters include a rank."""

import os
from collections.abc import Iterator

from torch import Tensor, distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from benchmarks.comparison.baselines.trainer import BaselineTrainer, RankContext, run_training
from benchmarks.comparison.cluster import INTERFACE
from gradchord.models.flat_model import get_optimizer_parameters

SINGLE_BUCKET_MB = 1024


class LossPassthrough(nn.Module):
    """Holds one optimizer's parameters and returns its loss unchanged.

    DDP around it reduces those gradients during that loss's backward pass, so the recipe's step is unchanged.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self.wrapped_parameters = nn.ParameterList(get_optimizer_parameters(optimizer))

    def forward(self, loss: Tensor) -> Tensor:
        return loss


def run_worker(context: RankContext) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
    rendezvous = (context.trial.directory / "rendezvous").as_uri()
    distributed.init_process_group("gloo", rendezvous, rank=context.rank, world_size=context.workers)
    baseline_trainer = BaselineTrainer(context)
    optimizers = baseline_trainer.trainer.optimizers.by_loss
    wrappers = {
        name: _wrap_optimizer(optimizer, context.hyperparameters.rank)
        for name, optimizer in optimizers.items()
    }
    recipe_losses = baseline_trainer.flat_model.recipe.losses

    def losses(model: nn.Module, inputs: Tensor, targets: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, loss in recipe_losses(model, inputs, targets):
            yield name, wrappers[name](loss)

    baseline_trainer.flat_model.recipe.losses = losses
    run_training(context, baseline_trainer)


def _wrap_optimizer(optimizer: Optimizer, rank: int | None) -> DistributedDataParallel:
    # Equal seeds give equal weights, so no broadcast. On Gloo, PowerSGD hangs with several buckets.
    wrapper = DistributedDataParallel(
        LossPassthrough(optimizer), init_sync=False, bucket_cap_mb=SINGLE_BUCKET_MB if rank else None
    )
    if rank:
        wrapper.register_comm_hook(PowerSGDState(None, rank, start_powerSGD_iter=2), powerSGD_hook)
    return wrapper
