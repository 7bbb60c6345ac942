import math
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

from gradchord.config.sweep import SweepSpec
from gradchord.coordinator.postgres.queries import JobView, Trial
from gradchord.coordinator.postgres.sweeps import Sweep
from gradchord.coordinator.sweeps.search import suggest_trials

LR = "hyperparameters.lr"


def create_sweep(seed):
    search = {"trials": 99, "seed": seed, "space": {LR: {"low": 1e-4, "high": 1, "log": True}}}
    fields = {
        "id": "s",
        "status": "RUNNING",
        "created_at": datetime.now(UTC),
        "folder": Path(),
        "output": Path(),
    }
    return Sweep(**fields, goal=("max", "accuracy"), spec=SweepSpec.parse({"search": search}))


def create_trial(values, status, **metrics):
    return JobView.model_construct(status=status, metrics=metrics, trial=Trial(number=1, values=values))


def test_search_avoids_diverging_values():
    """Accuracy grows with lr, but trials fail in the upper half of the logarithmic range."""
    late_failure_count = 0
    for sweep in map(create_sweep, (0, 100, 200)):
        trials = []
        for _ in range(30):
            [values] = suggest_trials(sweep, trials, 1)
            diverges = values[LR] > 0.01
            trials.append(
                create_trial(values, "FAILED")
                if diverges
                else create_trial(values, "COMPLETED", accuracy=values[LR])
            )
        late_failure_count += sum(job.status == "FAILED" for job in trials[10:])
    assert late_failure_count < 30


def test_search_avoids_running_trials():
    def get_median_distance(pending_trials):
        """From the optimal lr, in decades."""
        suggestions = [
            suggest_trials(create_sweep(seed), completed_trials + pending_trials, 1)[0] for seed in range(9)
        ]
        return median(abs(math.log10(values[LR]) + 2) for values in suggestions)

    completed_trials = [
        create_trial({LR: 10 ** (-n / 4)}, "COMPLETED", accuracy=-abs(n - 8)) for n in range(16)
    ]
    running_trials = [create_trial({LR: 10 ** (-2 + n / 50)}, "RUNNING") for n in range(-10, 11)]
    assert get_median_distance(running_trials) > 2 * get_median_distance([])
