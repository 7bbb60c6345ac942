"""The exact weights, the outer optimizer, and the replica that the workers hold."""

from functools import cache, cached_property

import torch
from torch import Tensor

from gradchord.config.errors import DivergedError, GradchordError
from gradchord.config.execution_mode import ExecutionMode
from gradchord.coordinator.iteration.aggregate import MeanAggregator
from gradchord.models.flat_model import Buffers, FlatModel, OptimizerGroup
from gradchord.models.recipe import Tuning
from gradchord.tasks.messages import WireCodec
from gradchord.tasks.payloads import NO_BUFFERS, Payload, get_packed_size
from gradchord.tasks.replica import Replica


class GlobalModel:
    def __init__(self, mode: ExecutionMode, flat_model: FlatModel) -> None:
        self._flat_model = flat_model
        self._weights = flat_model.parameters
        self._optimizers = OptimizerGroup(flat_model) if mode.exchanges_gradients else None
        self._slots: dict[str, Tensor] = {}
        """The outer momentum and the moving averages, allocated on first use."""
        self.replica = replica = Replica(flat_model, mode.delta_codec)
        self.get_update_size = cache(
            lambda codec, with_buffers=True: get_packed_size(
                replica.codecs[codec], replica.buffers if with_buffers else NO_BUFFERS
            )
        )

    def apply_update(
        self,
        aggregator: MeanAggregator,
        tuning: Tuning,
        samples_seen: int,
        delta_codec: WireCodec | None = None,
    ) -> Payload:
        """Step the weights, and return the delta for the replicas. This consumes `aggregator`."""
        if self._optimizers:
            self._apply_gradient(self._optimizers, aggregator.get_gradient(), tuning)
        else:
            self._apply_change(aggregator.get_change(tuning.outer_lr), tuning)
        # The codec's rounding error stays in this difference, and is sent with a later delta.
        residual = torch.sub(self._weights, self.replica.parameters, out=aggregator.vector)
        codec, buffers = delta_codec or self.replica.delta_codec, aggregator.buffers.get_mean()
        delta = Payload(self.replica.codecs[codec].encode(residual), buffers)
        if not delta.is_finite():
            raise DivergedError
        are_buffers_unchanged = all(map(torch.equal, buffers, self.replica.buffers, strict=True))
        self.replica.apply_delta(delta, codec)
        if (
            averaging := self._flat_model.recipe.averaging
        ) and not self._optimizers:  # data_parallel is exact
            fraction = min(1.0, aggregator.sample_count / (averaging * samples_seen))
            for name, value in (("average", self._weights), ("average_buffers", buffers.floats)):
                self._get_slot(name, value).lerp_(value, fraction)
        return Payload(delta.parts, NO_BUFFERS) if are_buffers_unchanged else delta

    @cached_property
    def loss_names(self) -> list[str]:
        return list((self._optimizers or OptimizerGroup(self._flat_model)).by_loss)

    def get_model_weights(self) -> tuple[Tensor, Buffers]:
        """The weights that users get: the moving average, if the recipe keeps one. Not a copy."""
        floats, integers = self.replica.buffers
        weights = self._slots.get("average", self._weights)
        return weights, Buffers(self._slots.get("average_buffers", floats), integers)

    def state_dict(self) -> dict[str, Tensor]:
        optimizer_state = self._optimizers.state_dict() if self._optimizers else {}
        return {
            "weights": self._weights,
            "replica": self.replica.parameters,
            **self.replica.buffers._asdict(),
            **{f"slot/{name}": value for name, value in self._slots.items()},
            **{f"optimizer/{name}": value for name, value in optimizer_state.items()},
        }

    def load_state_dict(self, state: dict[str, Tensor], iteration: int) -> None:
        if state["weights"].shape != self._weights.shape:
            raise GradchordError(
                f"The job's checkpoint has {len(state['weights']):,} parameters, and its model has "
                f"{len(self._weights):,}. The model must have changed since."
            )
        self._weights.copy_(state["weights"])
        self.replica.parameters.copy_(state["replica"])
        self.replica.buffers = Buffers(state["floats"], state["integers"])
        self.replica.iteration = iteration
        self._slots = _select_by_prefix(state, "slot/")
        if self._optimizers:
            self._optimizers.load_state_dict(_select_by_prefix(state, "optimizer/"))

    def _apply_gradient(self, optimizers: OptimizerGroup, gradient: Tensor, tuning: Tuning) -> None:
        self._flat_model.bind_gradients(gradient)
        self._flat_model.drop_empty_gradients()
        optimizers.set_lr(tuning.lr)
        for optimizer in optimizers.by_loss.values():
            optimizers.clip_gradients(optimizer)
            optimizer.step()
        self._flat_model.bind_gradients(None)
        self._flat_model.rebind_parameters()

    def _apply_change(self, change: Tensor, tuning: Tuning) -> None:
        self._weights.add_(change)
        if momentum := tuning.outer_momentum:  # Nesterov's
            self._weights.add_(self._get_slot("momentum", change).mul_(momentum).add_(change), alpha=momentum)

    def _get_slot(self, name: str, template: Tensor) -> Tensor:
        if name not in self._slots:
            self._slots[name] = torch.zeros_like(template)
        return self._slots[name]


def _select_by_prefix(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
