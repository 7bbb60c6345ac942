"""The resources that the Pulumi program creates for each stack."""

import pulumi
import pytest

from tests.deploy.stacks import EXTERNAL_COORDINATOR, IGNORE_DEPRECATIONS, deploy_stack

pytestmark = IGNORE_DEPRECATIONS


@pytest.mark.parametrize(
    ("stack", "count", "machine", "gpu", "spot"),
    [
        ("tiny", 1, "n1-standard-4", "nvidia-tesla-t4", False),
        ("small", 3, "n1-standard-4", "nvidia-tesla-t4", True),
        ("large", 7, "g2-standard-4", "nvidia-l4", True),
        ("huge", 15, "g2-standard-4", "nvidia-l4", True),
    ],
)
def test_stack_resources(stack, count, machine, gpu, spot):
    provider = deploy_stack(stack)
    vms = {vm["name"]: vm for vm in provider.list_resources("Instance")}
    assert len(vms) == count + 1 and len(provider.exports["workers"]) == count
    for vm in vms.values():
        assert vm["desiredStatus"] == "TERMINATED" and vm["labels"] == {"gradchord-stack": stack}
        assert vm["scheduling"]["maxRunDuration"] == {"seconds": 5 * 3600}
        assert vm["scheduling"]["instanceTerminationAction"] == "STOP"
        assert not vm["scheduling"]["automaticRestart"]
        assert set(vm["metadata"]) <= {"enable-oslogin", "startup-script"}
    for vm in map(vms.get, provider.exports["workers"]):
        assert (vm["machineType"], vm["guestAccelerators"]) == (machine, [{"type": gpu, "count": 1}])
        assert vm["scheduling"]["provisioningModel"] == ("SPOT" if spot else "STANDARD")
        assert (vm["scheduling"]["preemptible"], vm["scheduling"]["onHostMaintenance"]) == (spot, "TERMINATE")
    assert not vms[provider.exports["coordinator"]["vm"]]["scheduling"]["preemptible"]

    worker, staging = f"gradchord-{stack}-worker@example.org", provider.exports["staging"]
    grants = [inputs for kind, inputs in provider.resources if "iam" in kind.lower()]
    assert {grant["member"] for grant in grants} == {f"serviceAccount:{worker}"}
    assert {(grant["role"], grant.get("bucket") or grant["secretId"]) for grant in grants} == {
        ("roles/secretmanager.secretAccessor", provider.exports["secret"]),
        ("roles/storage.objectViewer", staging),
        ("roles/storage.objectCreator", staging),
    }
    assert not provider.list_resources("SecretVersion") and not provider.list_resources("Key")
    assert [bucket["publicAccessPrevention"] for bucket in provider.list_resources("Bucket")] == [
        "enforced"
    ] * 2
    assert {
        (*rule["allows"][0]["ports"], *rule.get("sourceRanges", ()), *rule.get("sourceServiceAccounts", ()))
        for rule in provider.list_resources("Firewall")
    } == {("22", "35.235.240.0/20"), ("7443", worker)}


def test_external_coordinator_needs_no_vm_and_no_open_port():
    provider = deploy_stack("small", **EXTERNAL_COORDINATOR)
    assert sorted(vm["name"] for vm in provider.list_resources("Instance")) == provider.exports["workers"]
    assert len(provider.list_resources("Account")) == 1
    assert [rule["allows"][0]["ports"] for rule in provider.list_resources("Firewall")] == [["22"]]
    assert provider.exports["coordinator"] == {
        "host": "lab.example.org",
        "port": 7443,
        "ssh": "train@lab.example.org:2222",
    }


@pytest.mark.parametrize(
    "changes",
    [
        {"coordinatorHost": "lab.example.org"},
        EXTERNAL_COORDINATOR | {"coordinatorSsh": "-v"},
        {"maxHours": 0},
    ],
)
def test_invalid_stack_config_is_rejected(changes):
    with pytest.raises(pulumi.RunError, match=r"coordinatorSsh|maxHours"):
        deploy_stack("tiny", **changes)
