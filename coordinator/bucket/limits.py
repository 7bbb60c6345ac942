"""A presigned URL allows a single PUT request, whose size a hosted object store limits."""

from gradchord.config.errors import UserError
from gradchord.config.job import JobSpec
from gradchord.models.flat_model import FlatModel

MAX_OBJECT_BYTES = 5 * 10**9


def check_fits_s3(job: JobSpec, flat_model: FlatModel) -> None:
    trained_bytes = flat_model.parameters.nbytes
    sizes = {
        "trained weights": trained_bytes + sum(buffer.nbytes for buffer in flat_model.get_buffers()),
        "frozen weights": sum(
            value.nbytes for value in flat_model.model.parameters() if not value.requires_grad
        ),
    }
    if job.mode.stores_optimizer_state:
        sizes["optimizer's two moments, which `resources.workers: 1` stores,"] = 2 * trained_bytes
    for description, size in sizes.items():
        if size > MAX_OBJECT_BYTES:
            raise UserError(
                f"model: its {description} take {size / 1e9:.1f} GB, and S3 allows "
                f"{MAX_OBJECT_BYTES / 1e9:g} GB in one upload."
            )
