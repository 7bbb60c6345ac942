"""One stack: its network, accounts, buckets and VMs. The VMs are left stopped, for train.py to start."""

import re
import shlex
from pathlib import Path

import pulumi
import pulumi_gcp as gcp

WORKER_IMAGE = (
    "projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580"
)
COORDINATOR_IMAGE = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64"
IAP_RANGE = "35.235.240.0/20"  # where Google's authenticated SSH tunnels come from

config, stack = pulumi.Config(), pulumi.get_stack()
prefix = f"gradchord-{stack}"
zone = config.require("zone")
region = zone.rpartition("-")[0]
max_seconds = round(3600 * config.require_float("maxHours"))
port = config.get_int("port", 7443)
worker_count = config.require_int("workers")
external_host, external_ssh = config.get("coordinatorHost"), config.get("coordinatorSsh")
if not 1 <= worker_count <= 32:
    raise pulumi.RunError("workers should be from 1 to 32, which is the most for one invite.")
if max_seconds < 1800:
    raise pulumi.RunError("maxHours should be 0.5 or more, as it includes installing and collecting.")
if bool(external_host) != bool(external_ssh):
    raise pulumi.RunError("For a coordinator elsewhere, set both coordinatorHost and coordinatorSsh.")
if external_ssh and not re.fullmatch(r"\w[\w.-]*@\w[\w.-]*(:\d+)?", external_ssh, re.ASCII):
    raise pulumi.RunError("coordinatorSsh should look like USER@HOST or USER@HOST:PORT.")

network = gcp.compute.Network(prefix, auto_create_subnetworks=False)
subnet = gcp.compute.Subnetwork(prefix, network=network.id, region=region, ip_cidr_range="10.74.0.0/24")


def create_account(role: str) -> gcp.serviceaccount.Account:
    return gcp.serviceaccount.Account(f"{prefix}-{role}", account_id=f"{prefix}-{role}"[:30].rstrip("-"))


def create_bucket(name: str, *, is_temporary: bool) -> gcp.storage.Bucket:
    return gcp.storage.Bucket(
        f"{prefix}-{name}",
        location=region.upper(),
        uniform_bucket_level_access=True,
        public_access_prevention="enforced",
        force_destroy=is_temporary,
        lifecycle_rules=[{"action": {"type": "Delete"}, "condition": {"age": 7}}] if is_temporary else None,
        opts=pulumi.ResourceOptions(retain_on_delete=not is_temporary),
    )


def create_instance(
    name: str,
    identity: gcp.serviceaccount.Account,
    machine_type: str,
    image: str,
    *,
    gpu: str | None = None,
    spot: bool = False,
    script: pulumi.Output[str] | None = None,
) -> gcp.compute.Instance:
    return gcp.compute.Instance(
        name,
        name=name,
        zone=zone,
        machine_type=machine_type,
        labels={"gradchord-stack": stack},
        boot_disk={
            "initialize_params": {
                "image": image,
                "size": config.get_int("diskGb", 50),
                "type": "pd-balanced",
            }
        },
        guest_accelerators=[{"type": gpu, "count": config.get_int("gpusPerWorker", 1)}] if gpu else None,
        # The public address is for outbound traffic. Unlike NAT, it is free while the VM is stopped.
        network_interfaces=[{"subnetwork": subnet.id, "access_configs": [{}]}],
        service_account={"email": identity.email, "scopes": ["cloud-platform"]},
        metadata={"enable-oslogin": "TRUE", **({} if script is None else {"startup-script": script})},
        scheduling={
            # Compute Engine enforces this from each start, whatever becomes of the workflow or the guest.
            "max_run_duration": {"seconds": max_seconds},
            "instance_termination_action": "STOP",
            "provisioning_model": "SPOT" if spot else "STANDARD",
            "preemptible": spot,
            "automatic_restart": False,
            "on_host_maintenance": "TERMINATE" if gpu else "MIGRATE",
        },
        desired_status="TERMINATED",
        allow_stopping_for_update=True,
        opts=pulumi.ResourceOptions(
            delete_before_replace=True,
            # The coordinator's image is not named after its family, which could be taken for a change.
            ignore_changes=None if gpu else ["bootDisk.initializeParams.image"],
        ),
    )


def build_startup_script(values: dict[str, str]) -> str:
    shebang, body = Path(__file__).with_name("worker.sh").read_text().split("\n", 1)
    return "\n".join([shebang, *(f"{name}={shlex.quote(value)}" for name, value in values.items()), body])


results, staging = create_bucket("results", is_temporary=False), create_bucket("staging", is_temporary=True)
# Each run adds its own version, so no invite is ever in Pulumi's state.
invite = gcp.secretmanager.Secret(f"{prefix}-invite", secret_id=f"{prefix}-invite", replication={"auto": {}})

worker = create_account("worker")
member = pulumi.Output.concat("serviceAccount:", worker.email)
gcp.secretmanager.SecretIamMember(
    f"{prefix}-invite", secret_id=invite.id, role="roles/secretmanager.secretAccessor", member=member
)
for role in "objectViewer", "objectCreator":  # to fetch the wheel and leave a log, but replace neither
    gcp.storage.BucketIAMMember(
        f"{prefix}-{role}", bucket=staging.name, role=f"roles/storage.{role}", member=member
    )

script = pulumi.Output.all(STAGING=staging.name, SECRET=invite.secret_id, VENV="/opt/gradchord").apply(
    build_startup_script
)
workers = [
    create_instance(
        f"{prefix}-worker-{number}",
        worker,
        config.require("machineType"),
        config.get("workerImage", WORKER_IMAGE),
        gpu=config.require("gpuType"),
        spot=config.require_bool("spot"),
        script=script,
    )
    for number in range(1, worker_count + 1)
]

accounts = [worker.email]
if external_host:
    pulumi.export("coordinator", {"host": external_host, "port": port, "ssh": external_ssh})
else:
    identity = create_account("coordinator")  # it has no roles, and only names the VM in firewall rules
    accounts.append(identity.email)
    vm = create_instance(
        f"{prefix}-coordinator", identity, config.require("coordinatorMachineType"), COORDINATOR_IMAGE
    )
    gcp.compute.Firewall(
        f"{prefix}-gate",
        network=network.id,
        allows=[{"protocol": "tcp", "ports": [str(port)]}],
        source_service_accounts=[worker.email],
        target_service_accounts=[identity.email],
    )
    pulumi.export("coordinator", {"host": vm.network_interfaces[0].network_ip, "port": port, "vm": vm.name})
gcp.compute.Firewall(
    f"{prefix}-ssh",
    network=network.id,
    allows=[{"protocol": "tcp", "ports": ["22"]}],
    source_ranges=[IAP_RANGE],
    target_service_accounts=accounts,
)

pulumi.export("zone", zone)
pulumi.export("workers", [instance.name for instance in workers])
pulumi.export("max_seconds", max_seconds)
pulumi.export("results", results.name)
pulumi.export("staging", staging.name)
pulumi.export("secret", invite.secret_id)
