"""The link speeds and CPU quotas of each scenario."""

from dataclasses import dataclass

WORKER_CORES = 0.4
"""A standard worker's CPU quota. On two cores, four workers leave the same quota for a server."""
UNIFORM_CORES = (WORKER_CORES,) * 4


@dataclass(frozen=True)
class Scenario:
    name: str
    worker_cores: tuple[float, ...] = UNIFORM_CORES
    mbits: tuple[float, float] | None = None
    """Each worker's upload and download rate, in Mbit/s. The hub's link is not shaped."""
    round_trip_ms: float = 0


SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        Scenario("lan"),
        Scenario("home", mbits=(20, 100)),
        Scenario("thin", mbits=(2, 10)),
        Scenario("mixed", (*UNIFORM_CORES[:-1], WORKER_CORES / 4), (20, 100)),
        Scenario("thin-mixed", (*UNIFORM_CORES[:-1], WORKER_CORES / 4), (2, 10)),
        Scenario("straggler", (*UNIFORM_CORES, WORKER_CORES / 20), (20, 100)),
        Scenario("far", mbits=(20, 100), round_trip_ms=40),
    )
}
