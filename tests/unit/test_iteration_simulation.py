"""The iteration logic on a simulated clock, with a broker that repeats, reorders, delays and loses events."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from gradchord.config.job import JobSpec
from gradchord.coordinator.broker.relayed_units import ChordHandle
from gradchord.coordinator.bucket.assets import JobAssets, save_assets
from gradchord.coordinator.bucket.checkpoints import CheckpointStore
from gradchord.coordinator.bucket.importer import import_dataset
from gradchord.coordinator.domain.clock import Clock
from gradchord.coordinator.domain.records import DispatchedUnit, Job
from gradchord.coordinator.iteration.commit import TrainingState
from gradchord.coordinator.iteration.global_model import GlobalModel
from gradchord.coordinator.iteration.plan import Planner
from gradchord.coordinator.iteration.policy import UpdatePolicy
from gradchord.coordinator.iteration.round import RoundExecutor
from gradchord.coordinator.iteration.runner import IterationRunner
from gradchord.coordinator.iteration.unit_builder import WorkUnitBuilder
from gradchord.coordinator.workers.heartbeat_consumer import HeartbeatConsumer
from gradchord.coordinator.workers.job_pool import JobWorkerPool
from gradchord.coordinator.workers.log_receiver import LogReceiver
from gradchord.models.classifiers import Mlp
from gradchord.models.data.loading import open_dataset
from gradchord.models.data.order import count_samples, split_spans
from gradchord.models.flat_model import FlatModel
from gradchord.models.registry import make_recipe
from gradchord.tasks.messages import Heartbeat, MachineInfo, TaskResult, Throughput, UpdateResult
from gradchord.tasks.payloads import NO_BUFFERS, Payload
from tests.support.in_memory import InMemoryCommitLog, InMemoryStore

TOTAL_SAMPLES = 1000
WORKERS = ("a", "b", "c")
MACHINE = MachineInfo(host="simulation", device="cpu", gpus=0, cores=1, memory_bytes=1)
FAULTS = (
    "unit lost",
    "unit repeated",
    "worker frozen",
    "result lost",
    "callback lost",
    "callback repeated",
    "replay",
)
SPEC = {"model": {"name": "mlp", "width": 1}, "dataset": "synthetic", "hyperparameters": {"batch_size": 8}}
MODES = {
    "fixed": {"batches_per_work_unit": 2, "num_workunits_per_update": 3},
    "auto": {},
    "overlap": {"overlap": True},
    "quorum": {"num_workunits_per_update": 2},
}


class SimulatedCluster(Clock):
    """Three workers, their broker and the clock. Each wait advances the time by half a second."""

    def __init__(self, job, replica, store, seed, fault_rate):
        self.fired_faults = Counter()
        self.max_open_chords = 0
        self._now, self._job, self._replica, self._store, self._fault_rate = (
            0.0,
            job,
            replica,
            store,
            fault_rate,
        )
        self._random = random.Random(seed)
        self._unit_by_worker = dict.fromkeys(WORKERS)
        self._frozen_until = Counter()
        self._queued_units, self._queued_callbacks, self._delivered_callbacks = [], [], []
        self._results, self._chords, self._callbacks = {}, {}, {}

    def get_time(self):
        return self._now

    def wait(self, event, timeout):
        self._now += 0.5
        assert self._now < 5000, "the job hangs"
        for name in self._random.sample(WORKERS, len(WORKERS)):
            if self._frozen_until[name] <= self._now:
                self._step_worker(name)
        self._random.shuffle(self._queued_callbacks)
        while self._queued_callbacks and self._random.random() < 0.7:
            self._delivered_callbacks.append(self._queued_callbacks.pop())
            self._run_callback(*self._delivered_callbacks[-1])
        if self._delivered_callbacks and self._fire_fault("replay"):  # under their chord's id, or the newest
            chord_id, results = self._random.choice(self._delivered_callbacks)
            self._run_callback(self._random.choice([chord_id, [*self._chords][-1]]), results)

    def remove_callback(self, handle):
        self._callbacks.pop(handle.id, None)

    def send(self, units, messages, on_complete):
        chord_id = f"chord-{len(self._chords)}"
        self._callbacks[chord_id] = on_complete
        self.max_open_chords = max(self.max_open_chords, len(self._callbacks))
        self._chords[chord_id] = [unit.id for unit in units]
        for unit, message in zip(units, messages, strict=True):
            self._queued_units += [(unit.queue, message)] * self._draw_copy_count("unit")
        self._random.shuffle(self._queued_units)
        return ChordHandle(chord_id, self._chords[chord_id], {})

    def read_heartbeats(self):
        throughput = Throughput(samples_per_second=40, transfer_seconds=0.01)
        for name, unit in self._unit_by_worker.items():
            if self._frozen_until[name] <= self._now:
                state = {"unit_id": unit and unit.id, "job_id": self._job.id, "throughput": throughput}
                yield Heartbeat(name=name, queues=("cpu",), machine=MACHINE, **state)

    def fetch_results(self, unit_ids):
        return [self._results[unit_id] for unit_id in unit_ids if unit_id in self._results]

    def complete_chord_part(self, handle, result):
        self._store_result(result)

    def revoke_units(self, unit_ids, workers=(), ended_chords=()):
        """These workers never notice, and finish whatever they get."""

    def find_disconnected(self, names):
        return []

    def _run_callback(self, chord_id, results):
        if callback := self._callbacks.get(chord_id):
            callback(results)

    def _step_worker(self, name):
        if unit := self._unit_by_worker[name]:
            if self._fire_fault("worker frozen"):
                self._frozen_until[name] = self._now + self._random.uniform(1, 10)
                return
            result, self._unit_by_worker[name] = self._compute_unit(name, unit), None
            if not self._fire_fault("result lost"):
                self._store_result(result)
        elif entries := [entry for entry in self._queued_units if entry[0] in ("cpu", f"cpu.{name}")]:
            self._queued_units.remove(entries[0])
            self._unit_by_worker[name] = entries[0][1]

    def _compute_unit(self, name, unit):
        """The update depends only on the unit's samples and on the weights that it was given."""
        samples = min(
            count_samples(unit.spans), self._random.randint(1, 5) * 8 if unit.seconds else TOTAL_SAMPLES
        )
        seed = hash((*split_spans(unit.spans, samples)[0], int(unit.weights.digest, 16)))
        change = torch.randn(len(self._replica.parameters), generator=torch.Generator().manual_seed(seed))
        buffers = self._replica.buffers if unit.sends_buffers else NO_BUFFERS
        payload = Payload(self._replica.codecs[unit.codec].encode(change), buffers)
        costs = {"bytes_down": 0, "download_seconds": 0, "compute_seconds": 0, "upload_seconds": 0}
        update = self._store.put(unit.upload_url, payload.to_bytes())
        result = UpdateResult(samples=samples, steps=1, losses={}, codec=unit.codec, update=update, **costs)
        return TaskResult(unit_id=unit.id, worker=name, outcome=result)

    def _store_result(self, result):
        self._results[result.unit_id] = result
        for chord_id, unit_ids in self._chords.items():
            if result.unit_id in unit_ids and len(results := self.fetch_results(unit_ids)) == len(unit_ids):
                shuffled = self._random.sample(results, len(results))
                self._queued_callbacks += [(chord_id, shuffled)] * self._draw_copy_count("callback")

    def _draw_copy_count(self, kind):
        return 0 if self._fire_fault(f"{kind} lost") else 2 if self._fire_fault(f"{kind} repeated") else 1

    def _fire_fault(self, name):
        fires = self._random.random() < self._fault_rate
        self.fired_faults[name] += fires
        return fires


@pytest.fixture
def run_simulation(tmp_path):
    store = InMemoryStore()
    dataset = import_dataset(open_dataset(JobSpec.parse(SPEC), Mlp, tmp_path), store, lambda *_: None)

    def run_simulation(mode, seed=0, fault_rate=0, policy=None):
        """Return the final weights, the faults that fired, and the keys that were read during training."""
        spec, commit_log = JobSpec.parse(SPEC | {"distributed": MODES[mode]}), InMemoryCommitLog()
        job = Job(f"{mode}-{seed}-{fault_rate}-{bool(policy)}", spec, dataset.fingerprint, tmp_path)
        recipe, policy = make_recipe(spec.model, dataset.info), policy or UpdatePolicy()
        model, checkpoints = (
            GlobalModel(spec.mode, FlatModel(recipe, 0)),
            CheckpointStore(job.id, store, tmp_path),
        )
        save_assets(job, store, {})
        checkpoints.save(0, model.state_dict()).result()
        state = TrainingState(job, model, commit_log, store, checkpoints)
        cluster = SimulatedCluster(job, model.replica, store, seed, fault_rate)
        heartbeats = HeartbeatConsumer(cluster, cluster, commit_log, LogReceiver(None), cluster)
        pool, planner = (
            JobWorkerPool(job, heartbeats.registry, cluster),
            Planner(spec, recipe, TOTAL_SAMPLES, model.get_update_size),
        )
        builder = WorkUnitBuilder(job, JobAssets(job, store), planner, state, store, policy)
        rounds = RoundExecutor(cluster, heartbeats, pool, cluster)
        runner = IterationRunner(planner, pool, builder, rounds, state, policy, cluster)
        heartbeats.poll_heartbeats()
        for name in WORKERS:
            heartbeats.registry.assign_job(name, job.id)
        store.read_keys.clear()
        while runner.pending_spans:
            if not runner.run_round(lambda: None, lambda: None):
                cluster.wait(None, 0)
        read_keys = list(store.read_keys)
        assert cluster.max_open_chords == (2 if mode == "overlap" else 1)

        units = [completed for _, units in commit_log.commits for completed in units]
        spans = [span for each in units for span in split_spans(each.unit.spans, each.result.samples)[0]]
        assert sorted(position for span in spans for position in range(*span)) == list(range(TOTAL_SAMPLES))
        weights = model.get_model_weights()[0].clone()
        state.restore_weights()
        assert torch.equal(model.get_model_weights()[0], weights), "a replay of the log gives other weights"
        return weights, cluster.fired_faults, read_keys

    return run_simulation


@pytest.mark.parametrize("mode", MODES)
def test_each_sample_is_committed_once_despite_repeated_reordered_late_and_lost_events(run_simulation, mode):
    baseline_weights, fired_faults, _ = run_simulation(mode)
    for seed in range(12):
        weights, faults, _ = run_simulation(mode, seed, fault_rate=0.15)
        fired_faults += faults
        assert torch.equal(weights, baseline_weights) or mode != "fixed"
    assert all(fired_faults[fault] for fault in FAULTS)


class ClippingPolicy(UpdatePolicy):
    def weight_updates(self, completed, messages, lr):
        return [replace(completed[0], weight=0.5), *completed[1:]]


def test_clipping_an_update_downloads_each_update_once(run_simulation, monkeypatch):
    monkeypatch.setattr(DispatchedUnit, "needs_inspection", True)
    unclipped_weights, _, _ = run_simulation("fixed")
    weights, _, read_keys = run_simulation("fixed", policy=ClippingPolicy())
    assert not torch.equal(weights, unclipped_weights)
    assert set(Counter(read_keys).values()) == {1}
