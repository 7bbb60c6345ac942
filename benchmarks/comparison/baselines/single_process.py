"""Plain PyTorch, with no communication."""

from benchmarks.comparison.baselines.trainer import BaselineTrainer, RankContext, run_training


def run_worker(context: RankContext) -> None:
    run_training(context, BaselineTrainer(context))


def run_fp32_worker(context: RankContext) -> None:
    run_training(context, BaselineTrainer(context, "fp32"))
