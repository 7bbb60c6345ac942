"""Importing a large directory of photos: `python -m benchmarks.importing [--count N]`."""

import io
import multiprocessing
import os
import shutil
import threading
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageOps

WIDTH, HEIGHT, SIZE = 178, 218, 64
UNIQUE_IMAGE_COUNT = 500


def write_photos(directory: Path, count: int) -> list[Path]:
    """Write JPEGs with CelebA's dimensions and typical file size. All files and shards are distinct."""
    directory.mkdir()
    random, images = np.random.default_rng(0), []
    for _ in range(UNIQUE_IMAGE_COUNT):
        coarse = Image.fromarray(random.integers(256, size=(14, 12, 3), dtype=np.uint8))
        pixels = np.asarray(coarse.resize((WIDTH, HEIGHT))) + random.normal(0, 3, (HEIGHT, WIDTH, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(content := io.BytesIO(), "JPEG")
        images.append(content.getvalue())
    paths = [directory / f"{number:06}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(images[number % UNIQUE_IMAGE_COUNT] + b"%d" % number)
    return paths


def decode_photos(paths: list[Path]) -> None:
    for path in paths:
        with Image.open(path) as image:
            np.asarray(ImageOps.fit(image, (SIZE, SIZE), Image.Resampling.BILINEAR))


def measure_decoding_speed(paths: list[Path]) -> float:
    """Images per second with Pillow only, with one process per core."""
    cores = os.cpu_count() or 1
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(decode_photos, [paths[:2000]] * cores))
        start_time = time.perf_counter()
        list(pool.map(decode_photos, [paths[core::cores] for core in range(cores)]))
        return len(paths) / (time.perf_counter() - start_time)


@contextmanager
def sample_memory() -> Iterator[list[int]]:
    """Record this process's resident memory twice per second."""
    rss_samples, stopped = [psutil.Process().memory_info().rss], threading.Event()

    def record_samples() -> None:
        while not stopped.wait(0.5):
            rss_samples.append(psutil.Process().memory_info().rss)

    threading.Thread(target=record_samples).start()
    try:
        yield rss_samples
    finally:
        stopped.set()


def main() -> None:
    # Imported here, because each decoding process imports this module.
    from gradchord.config.job import JobSpec
    from gradchord.coordinator.bucket.importer import import_dataset
    from gradchord.models.data.loading import open_dataset
    from gradchord.models.dcgan import Dcgan
    from tests.support.cluster import open_temporary_cluster

    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200_000)
    count = parser.parse_args().count
    with open_temporary_cluster() as local_cluster:
        paths = write_photos(directory := local_cluster.directory / "photos", count)
        os.sync()
        job = {"model": "dcgan", "dataset": str(directory)}

        def time_import() -> tuple[float, int]:
            start_time = time.perf_counter()
            dataset = open_dataset(JobSpec.parse(job), Dcgan, local_cluster.directory)
            manifest = import_dataset(dataset, local_cluster.store, lambda *_: None)
            return time.perf_counter() - start_time, sum(shard.size for shard in manifest.train)

        initial_speed = measure_decoding_speed(paths[: count // 8])
        server_seconds = -sum(local_cluster.get_server_process("garage").cpu_times()[:2])
        with sample_memory() as rss_samples:
            seconds, stored_bytes = time_import()
        server_seconds += sum(local_cluster.get_server_process("garage").cpu_times()[:2])
        pillow_speed = (initial_speed + measure_decoding_speed(paths[-count // 8 :])) / 2
        speed = count / seconds
        print(f"Import: {speed:,.0f}/s, {speed / pillow_speed:.0%} of Pillow's {pillow_speed:,.0f}")
        print(f"The S3 server took {server_seconds / seconds / psutil.cpu_count():.0%} of the cores")
        peaks = [
            f"{(max(part) - rss_samples[0]) / 1e6:.0f}"
            for part in np.array_split(rss_samples, 10)
            if len(part)
        ]
        print(f"Peak megabytes above the initial value, per tenth of the import: {', '.join(peaks)}")
        print(f"Repeated import: {time_import()[0]:.1f} s")
        directory = Path(shutil.move(directory, local_cluster.directory / "moved"))
        job["dataset"] = str(directory)
        print(f"After a move: {time_import()[0]:.1f} s")

        local_cluster.ensure_workers("cpu")
        run = local_cluster.start(job)
        run.wait_for_iterations(1)
        fetched_bytes = sum(
            path.stat().st_size for path in (local_cluster.directory / "worker" / "cache").iterdir()
        )
        print(
            f"Fetched for the first unit: {fetched_bytes / stored_bytes:.2%} of {stored_bytes / 1e6:,.0f} MB"
        )


if __name__ == "__main__":
    main()
