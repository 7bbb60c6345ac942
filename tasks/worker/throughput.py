"""Moving estimates of a worker's compute and transfer speed, robust to a single stall."""

from collections import deque
from statistics import median_low

from gradchord.tasks.messages import Throughput, WireCodec

HALF_LIFE_SECONDS = 1.0
MAX_STALL_SECONDS = 0.3
HISTORY_LENGTH = 3


class ThroughputEstimator:
    def __init__(self, device_count: int) -> None:
        self._device_count = device_count
        self._is_warmed_up = False
        self._samples = 0.0
        self._seconds = 0.0
        self._codec: WireCodec | None = None
        self._transfer_times: deque[tuple[float, float]] = deque(maxlen=HISTORY_LENGTH)
        self._upload_rates: deque[float] = deque(maxlen=HISTORY_LENGTH)
        self._download_rates: deque[float] = deque(maxlen=HISTORY_LENGTH)

    @property
    def finalization_seconds(self) -> float:
        """The median time to encode and upload an update."""
        return median_low([seconds for _, seconds in self._transfer_times] or [0])

    def estimate_seconds(self, sample_count: int) -> float:
        return sample_count * self._seconds / self._samples if self._samples else 0.0

    def record_step(self, sample_count: int, seconds: float) -> None:
        if self._samples:
            seconds = min(seconds, 2 * self.estimate_seconds(sample_count) + MAX_STALL_SECONDS)
        if self._is_warmed_up:
            decay = 0.5 ** (seconds / HALF_LIFE_SECONDS)
            self._samples = self._samples * decay + sample_count
            self._seconds = self._seconds * decay + seconds
        self._is_warmed_up = True  # the first step compiles kernels, so its time is not representative

    def record_upload(self, size: int, seconds: float) -> None:
        self._upload_rates.append(size / seconds)

    def record_download(self, size: int, seconds: float) -> None:
        self._download_rates.append(size / seconds)

    def record_unit(self, codec: WireCodec, loading_seconds: float, finalization_seconds: float) -> None:
        if codec != self._codec:
            self._transfer_times.clear()
        self._codec = codec
        self._transfer_times.append((loading_seconds, finalization_seconds))

    def get_throughput(self) -> Throughput | None:
        if not self._seconds:
            return None
        return Throughput(
            samples_per_second=self._samples / self._seconds,
            transfer_seconds=median_low([sum(parts) for parts in self._transfer_times.copy()] or [0]),
            upload_bytes_per_second=max(self._upload_rates.copy(), default=None),
            download_bytes_per_second=max(self._download_rates.copy(), default=None),
            devices=self._device_count,
        )
