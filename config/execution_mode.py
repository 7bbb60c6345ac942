"""How a job's iterations run, derived once from its spec."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

if TYPE_CHECKING:
    from gradchord.config.job import CodecName, JobSpec


@dataclass(frozen=True)
class ExecutionMode:
    exchanges_gradients: bool
    """Updates are gradients, and the coordinator runs the optimizer. Otherwise they are weight deltas."""
    is_deterministic: bool
    """Iterations do not depend on the available workers, so the job is bitwise reproducible."""
    is_single_worker: bool
    is_time_limited: bool
    """Units end at a deadline. Otherwise each has a fixed number of batches."""
    stores_optimizer_state: bool
    """The worker uploads its optimizer state with each update, so that another can continue from it."""
    update_codec: CodecName | None
    """None if the planner chooses a codec for each worker's bandwidth."""
    delta_codec: CodecName
    overlap: Literal["auto", "always", "never"]
    """Whether transfers overlap with training. With "auto", the planner decides from its measurements."""

    @classmethod
    def from_spec(cls, spec: JobSpec) -> Self:
        distributed = spec.distributed
        exchanges_gradients = distributed.strategy == "data_parallel"
        is_deterministic = None not in (
            distributed.batches_per_work_unit,
            distributed.num_workunits_per_update,
        )
        is_single_worker = spec.resources.workers == 1
        default_codec: CodecName | None = "int4" if is_deterministic or exchanges_gradients else None
        update_codec = (spec.compression.method or default_codec) if spec.compression.enabled else "none"
        overlap: Literal["auto", "always", "never"] = "always" if distributed.overlap else "never"
        if distributed.overlap is None and not (spec.find_overlap_conflict() or update_codec):
            overlap = "auto"
        return cls(
            overlap=overlap,
            exchanges_gradients=exchanges_gradients,
            is_deterministic=is_deterministic,
            is_single_worker=is_single_worker,
            is_time_limited=not (distributed.batches_per_work_unit or exchanges_gradients),
            stores_optimizer_state=is_single_worker and not exchanges_gradients,
            update_codec=update_codec,
            # With fewer than four bits, the workers' copy would lag far behind the exact weights.
            delta_codec=update_codec if update_codec in ("none", "bf16", "int8") else "int4",
        )
