"""hivemind: local steps, while the weights are averaged in 8 bits in the background.

Its other mode, one optimizer step for each large batch, makes a few dozen steps in an entire trial.
"""

import signal
import time

import torch

from benchmarks.comparison.baselines.hivemind_patches import hivemind
from benchmarks.comparison.baselines.trainer import BaselineTrainer, RankContext, run_training
from benchmarks.comparison.cluster import Host

SMALL_TENSOR_SIZE = 2**12
MATCHMAKING_SECONDS = 1.0
REPORTS_PER_ROUND = 5
"""hivemind signs and sends a report for every reported step, which is expensive for small batches."""


def run_server(context: RankContext) -> None:
    """Run the DHT's bootstrap peer."""
    dht = _join_dht(context.trial.cluster.hub, [])
    (context.trial.directory / "address.part").write_text(str(dht.get_visible_maddrs()[0]))
    (context.trial.directory / "address.part").replace(context.trial.directory / "address")
    signal.pause()


def run_worker(context: RankContext) -> None:
    assert context.rank is not None and context.hyperparameters.local_steps
    baseline_trainer, address = BaselineTrainer(context), context.trial.directory / "address"
    while not address.exists():
        time.sleep(0.05)
    # The trainer applies the steps. hivemind shares its memory, without gradients, only to average it.
    sizes = [
        view.numel()
        for view in baseline_trainer.flat_model.create_views(baseline_trainer.flat_model.parameters)
    ]
    weights = [
        torch.nn.Parameter(chunk) for chunk in baseline_trainer.flat_model.parameters.data.split(sizes)
    ]
    codecs = hivemind.compression
    compression = codecs.SizeAdaptiveCompression(
        SMALL_TENSOR_SIZE, codecs.Float16Compression(), codecs.Uniform8BitQuantization()
    )
    report_interval = max(1, context.hyperparameters.local_steps // REPORTS_PER_ROUND)
    optimizer = hivemind.Optimizer(
        dht=_join_dht(context.trial.cluster.workers[context.rank], [address.read_text()]),
        run_id="comparison",
        optimizer=torch.optim.SGD(weights, lr=0),
        target_batch_size=context.hyperparameters.batch_size
        * context.hyperparameters.local_steps
        * context.workers,
        use_local_updates=True,
        delay_state_averaging=True,
        state_averaging_compression=compression,
        load_state_compression=compression,
        matchmaking_time=MATCHMAKING_SECONDS,
        next_chunk_timeout=30,
        averager_opts={"target_group_size": context.workers, "request_timeout": 0.9 * MATCHMAKING_SECONDS},
        tracker_opts={"default_refresh_period": 0.5, "max_refresh_period": 1},
        verbose=True,
    )
    unreported_steps = 0

    def average_weights() -> None:
        nonlocal unreported_steps
        unreported_steps += 1
        # A step would wait for the round in progress, so none is made until it is over.
        if unreported_steps >= report_interval and not optimizer.state_averager.averaging_in_progress:
            optimizer.step(batch_size=unreported_steps * context.hyperparameters.batch_size)
            unreported_steps = 0

    run_training(context, baseline_trainer, average_weights)


def _join_dht(host: Host, initial_peers: list[str]) -> hivemind.DHT:
    hivemind.p2p.P2P._UNIX_SOCKET_PREFIX = "/unix/proc/self/cwd/"  # or a killed daemon leaves sockets in /tmp
    return hivemind.DHT(
        initial_peers,
        start=True,
        host_maddrs=[f"/ip4/{host.address}/tcp/0"],
        auto_nat=False,
        nat_port_map=False,
        use_relay=False,
        use_ipfs=False,
    )
