"""flwr's FedAvg: a server on the hub, and clients that keep their optimizers from round to round."""

import socket
import time
from typing import Any

import torch
from flwr.client import NumPyClient, start_client
from flwr.common import NDArrays, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvgM
from flwr.server.strategy.aggregate import aggregate

from benchmarks.comparison.baselines.trainer import BaselineTrainer, RankContext, SnapshotWriter
from gradchord.models.flat_model import FlatModel

PORT = 8080


class Client(NumPyClient):
    def __init__(self, context: RankContext) -> None:
        self._hyperparameters = context.hyperparameters
        self._baseline_trainer = BaselineTrainer(context)

    def fit(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[NDArrays, int, dict[str, Any]]:
        steps = self._hyperparameters.local_steps
        assert steps
        _load_arrays(self._baseline_trainer.flat_model, parameters)
        for _ in range(steps):
            self._baseline_trainer.step()
        return _to_arrays(self._baseline_trainer.flat_model), steps * self._hyperparameters.batch_size, {}


class Strategy(FedAvgM):
    """FedAvg, with server momentum if the tuning finds that it helps."""

    def aggregate_fit(
        self, server_round: int, results: list[Any], failures: list[Any]
    ) -> tuple[Parameters, dict[str, Any]]:
        stepped, metrics = super().aggregate_fit(server_round, results, failures)
        assert stepped, f"every client failed: {failures}"
        # Momentum would make BatchNorm's variances negative, so buffers use the plain mean.
        buffers = aggregate(
            [(parameters_to_ndarrays(fit.parameters)[1:], fit.num_examples) for _, fit in results]
        )
        return ndarrays_to_parameters([parameters_to_ndarrays(stepped)[0], *buffers]), metrics


def run_server(context: RankContext) -> None:
    flat_model = context.build_model()
    writer = SnapshotWriter(context, flat_model)

    def publish_weights(round_number: int, arrays: NDArrays, config: dict[str, Any]) -> None:
        if round_number:
            _load_arrays(flat_model, arrays)
            writer.record_progress()

    strategy = Strategy(
        server_momentum=context.hyperparameters.momentum or 0.0,
        fraction_evaluate=0,
        min_fit_clients=context.workers,
        min_available_clients=context.workers,
        initial_parameters=ndarrays_to_parameters(_to_arrays(flat_model)),
        evaluate_fn=publish_weights,
    )
    address = f"{context.trial.cluster.hub.address}:{PORT}"
    start_server(server_address=address, config=ServerConfig(num_rounds=1_000_000), strategy=strategy)


def run_worker(context: RankContext) -> None:
    client, hub = Client(context), context.trial.cluster.hub.address
    while not _is_listening(hub):
        time.sleep(0.1)
    start_client(server_address=f"{hub}:{PORT}", client=client.to_client(), insecure=True)


def _is_listening(address: str) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex((address, PORT)) == 0


def _to_arrays(flat_model: FlatModel) -> NDArrays:
    return [flat_model.parameters.numpy(), flat_model.get_buffers().floats.numpy()]


def _load_arrays(flat_model: FlatModel, arrays: NDArrays) -> None:
    parameters, floats = map(torch.tensor, arrays)
    flat_model.load(parameters, flat_model.get_buffers()._replace(floats=floats))
