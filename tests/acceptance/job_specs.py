"""Job specs that several test modules share."""

SYNTHETIC_SAMPLE_COUNT = 8192
SHORT_JOB = {"model": {"name": "mlp", "width": 16}, "dataset": "synthetic", "hyperparameters": {"epochs": 1}}
ENDLESS_JOB = SHORT_JOB | {"hyperparameters": {"epochs": 100_000}}
FIXED_JOB = {
    "model": {"name": "cnn", "width": 4},
    "dataset": "synthetic",
    "hyperparameters": {"batch_size": 32, "lr": 0.002, "epochs": 3},
    "distributed": {"batches_per_work_unit": 3, "num_workunits_per_update": 2},
    "checkpointing": {"every_n_steps": 15},
}
"""Its unit size and count are set, so its weights are reproducible bit for bit."""
