"""The threads that carry overlapped units from download to training to upload."""

import queue
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from gradchord.tasks.messages import UpdateResult, WorkUnit
from gradchord.tasks.worker.overlap import FetchedUnit, OverlappedTrainer, TrainedUnit


class UnitOwner(Protocol):
    def is_unit_active(self, unit_id: str) -> bool: ...

    def set_thread_count(self, unit: WorkUnit) -> None: ...

    def finish_unit(self, unit_id: str, outcome: UpdateResult | Exception) -> object: ...


class UnitPipeline:
    def __init__(self, trainer: OverlappedTrainer, owner: UnitOwner) -> None:
        self.trainer = trainer
        self.is_uploading = False
        self._owner = owner
        self._fetched_units: queue.SimpleQueue[FetchedUnit] = queue.SimpleQueue()
        self._is_closing = False
        self._training_thread = ThreadPoolExecutor(1, thread_name_prefix="train")
        self._upload_thread = ThreadPoolExecutor(1, thread_name_prefix="upload")

    def submit_unit(self, unit: WorkUnit) -> None:
        """Download on the caller's thread. The owner's `finish_unit` gets the outcome later."""
        self._fetched_units.put(self.trainer.fetch_unit(unit))
        self._training_thread.submit(self._train_next_unit)

    def close(self) -> None:
        """End each unit as early as it may, and wait for its upload."""
        self._is_closing = True
        self._training_thread.shutdown()
        self._upload_thread.shutdown()

    def _train_next_unit(self) -> None:
        fetched = self._fetched_units.get()
        unit_id = fetched.unit.id
        try:
            self._owner.set_thread_count(fetched.unit)
            trained = self.trainer.train_unit(
                fetched,
                lambda: self._owner.is_unit_active(unit_id),
                lambda: self._is_closing or not self._fetched_units.empty(),
            )
        except Exception as error:
            self._owner.finish_unit(unit_id, error)
        else:
            self._upload_thread.submit(self._upload_update, trained)

    def _upload_update(self, trained: TrainedUnit) -> None:
        outcome: UpdateResult | Exception
        self.is_uploading = True
        try:
            outcome = self.trainer.upload_update(trained)
        except Exception as error:
            outcome = error
        self.is_uploading = False
        self._owner.finish_unit(trained.fetched.unit.id, outcome)
