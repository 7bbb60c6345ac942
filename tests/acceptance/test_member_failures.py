"""Units that fail on members' workers: whether the job fails, and that other jobs still run."""

from functools import partial

import pytest

from gradchord.models.training import Trainer
from tests.acceptance.job_specs import ENDLESS_JOB, SHORT_JOB

DIVERGING_JOB = SHORT_JOB | {"hyperparameters": {"lr": 1e30}}


@pytest.fixture
def service(gateway_service):
    return gateway_service


def fail_on_width(width):
    """Make a worker raise on models of this width, which train correctly on other workers."""
    original_step = Trainer.step

    def step(self, *batch):
        if self.flat_model.recipe.options.width == width:
            raise ArithmeticError("injected fault")
        return original_step(self, *batch)

    Trainer.step = step


def test_divergence_on_only_member_fails_job(service):
    service.add_member(service.create_invite("Honest"))
    job = service.wait_for_job(service.submit(DIVERGING_JOB), lambda job: job["status"] == "FAILED", 60)
    assert "on the coordinator too: training diverged" in job["note"]
    service.wait_for_completion(service.submit(SHORT_JOB))


def test_divergence_on_two_members_fails_job_without_incidents(service):
    for name in "Gil", "Hal":
        service.add_member(service.create_invite(name))
    service.wait_for_workers(2)
    job_id = service.submit(DIVERGING_JOB | {"resources": {"workers": 1}})
    assert "diverged" in service.wait_for_job(job_id, lambda job: job["status"] == "FAILED")["note"]
    assert not service.execute_sql("SELECT 1 FROM incidents WHERE job_id = :id", id=job_id)


def test_faulty_member_neither_fails_job_nor_blocks_queue(service):
    worker = service.add_member(service.create_invite("Faulty"), inject_fault=partial(fail_on_width, 8))
    blocked_id = service.submit(ENDLESS_JOB | {"model": {"name": "mlp", "width": 8}})
    service.wait_for_job(blocked_id, lambda job: "injected fault" in job["note"])
    service.wait_for_completion(service.submit(SHORT_JOB), 60)
    assert service.get_job(blocked_id)["status"] == "RECOVERING"
    worker.kill()
    service.ensure_workers(1)
    service.wait_for_iterations(blocked_id)
