"""The manifests pass the schema check, and what they run trains a job through a failover."""

import json
import re
import secrets
import signal
import subprocess
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from ruamel.yaml import YAML

from gradchord.config.job import QUEUES
from tests.deploy.containers import Containers, Network
from tests.deploy.tools import find_tool
from tests.support.processes import BIN, ROOT, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")


@pytest.fixture(scope="module")
def rendered_yaml():
    return subprocess.check_output(
        [find_tool("kustomize"), "build", ROOT / "deploy" / "kubernetes"], text=True
    )


@pytest.fixture(scope="module")
def manifests(rendered_yaml):
    return {
        (each["kind"], each["metadata"]["name"]): each for each in YAML(typ="safe").load_all(rendered_yaml)
    }


class Pod:
    """Runs the deployment's only container, like a kubelet."""

    def __init__(self, containers, deployment, secret, trust):
        template, self.name = deployment["spec"]["template"], f"pod-{secrets.token_hex(4)}"
        [self.container] = template["spec"]["containers"]
        self.containers, self.network = containers, Network()
        labels = {f"metadata.labels['{key}']": value for key, value in template["metadata"]["labels"].items()}
        sources = {
            "fieldRef": lambda source: (labels | {"metadata.name": self.name})[source["fieldPath"]],
            "resourceFieldRef": lambda source: "1",
            "secretKeyRef": lambda source: secret[source["key"]],
            "configMapKeyRef": lambda source: {"PUBLIC_HOST": "127.0.0.1"}[source["key"]],
        }
        self.variables = trust | (secret if "envFrom" in self.container else {})
        for entry in self.container["env"]:
            [(kind, source)] = entry.get("valueFrom", {None: None}).items()
            self.variables[entry["name"]] = (
                sources[kind](source) if kind else self.network.localize(entry["value"])
            )
        command = [
            re.sub(r"\$\((\w+)\)", lambda m: self.variables[m[1]], w) for w in self.container["command"]
        ]
        self.program = self.run(*command)

    def run(self, *command):
        return self.containers.start(self.name, list(map(self.network.localize, command)), self.variables)

    def run_probe(self, name):
        if "exec" in (probe := self.container[name]):
            return self.run(*probe["exec"]["command"]).process.wait(probe["timeoutSeconds"]) == 0
        get = probe["httpGet"]
        [port] = [each["containerPort"] for each in self.container["ports"] if each["name"] == get["port"]]
        response = self.network.get(f"{get['scheme'].lower()}://127.0.0.1:{port}{get['path']}")
        return response is not None and response.status == 200


def test_manifests_are_valid_and_consistent(rendered_yaml, manifests, tmp_path):
    (tmp_path / "all.yaml").write_text(rendered_yaml)
    report = subprocess.check_output(
        [BIN / "kubernetes-validate", "--strict", tmp_path / "all.yaml"], text=True
    )
    assert report.count("passed") == sum("keda.sh" not in each["apiVersion"] for each in manifests.values())

    assert "type" not in manifests["Service", "gradchord"]["spec"]  # so it stays inside the cluster
    for queue in QUEUES:
        scaler = manifests["ScaledObject", f"worker-{queue}"]["spec"]
        assert scaler["triggers"][0]["metadata"]["valueLocation"] == f"demand.{queue}"
        workers = manifests["Deployment", scaler["scaleTargetRef"]["name"]]["spec"]
        assert workers["selector"]["matchLabels"]["queue"] == queue
        assert "envFrom" not in workers["template"]["spec"]["containers"][0]
        # The service would otherwise add GRADCHORD_PORT and the like.
        assert workers["template"]["spec"]["enableServiceLinks"] is False


def test_pods_train_through_failover_and_scale_down(manifests, hosted, local_cluster, tmp_path):
    secret = {name: value for name, value in hosted.items() if name.startswith("GRADCHORD_")}
    trust = {name: value for name, value in hosted.items() if name not in secret}
    # With a gateway, which adds TLS, a bucket on loopback must use plain HTTP.
    secret |= {
        name: value
        for name, value in local_cluster.server_variables.items()
        if name.startswith("GRADCHORD_S3_")
    }
    secret |= {name: secrets.token_hex(16) for name in ("GRADCHORD_API_TOKEN", "GRADCHORD_METRICS_TOKEN")}
    [login] = manifests["TriggerAuthentication", "gradchord"]["spec"]["secretTargetRef"]
    headers = {"Authorization": f"Bearer {secret[login['key']]}"}
    [trigger] = manifests["ScaledObject", "worker-cpu"]["spec"]["triggers"]

    def call_api(pod, path):
        owner_headers = {"Authorization": f"Bearer {secret['GRADCHORD_API_TOKEN']}"}
        return pod.network.get(f"http://127.0.0.1:8080{path}", headers=owner_headers).json()

    def get_demand(pod):
        url = urlsplit(trigger["metadata"]["url"])
        value = pod.network.get(f"{url.scheme}://127.0.0.1:{url.port}{url.path}", headers=headers).json()
        for key in trigger["metadata"]["valueLocation"].split("."):
            value = value[key]
        return value

    with closing(Containers(tmp_path)) as containers:

        def start(name):
            return Pod(containers, manifests["Deployment", name], secret, trust)

        (leader := start("coordinator")).program.wait_for_output("Ready.")
        (standby := start("coordinator")).program.wait_for_output("Standing by")
        assert leader.run_probe("livenessProbe") and leader.run_probe("readinessProbe")
        assert standby.run_probe("livenessProbe") and not standby.run_probe("readinessProbe")
        assert get_demand(leader) == 0
        assert leader.network.get("https://127.0.0.1:7443/api/jobs", headers=headers).status == 403

        # One unit of the whole epoch, which is long enough to be interrupted.
        job = {"model": "dcgan", "dataset": "fashion-sample", "hyperparameters": {"epochs": 1}}
        job |= {"distributed": {"batches_per_work_unit": 1000, "num_workunits_per_update": 1}}
        (tmp_path / "long.json").write_text(json.dumps(job | {"resources": {"workers": 3}}))
        long_job_id = json.loads(leader.run("gradchord", "submit", "long.json", "--json").wait().output)["id"]
        assert get_demand(leader) == 1
        (terminated_worker := start("worker-cpu")).program.wait_for_output("Joining job")
        terminated_worker.program.send_signal(signal.SIGTERM)
        terminated_worker.program.wait(timeout=15)
        assert call_api(leader, f"/api/jobs/{long_job_id}")["iteration"] == 0
        leader.run("gradchord", "cancel", long_job_id).wait()

        fixed = "--set=distributed={batches_per_work_unit: 4, num_workunits_per_update: 1}"
        submitted = leader.run(
            "gradchord", "submit", "smoke", "--epochs=1", fixed, "--output=results", "--json"
        ).wait()
        path = f"/api/jobs/{json.loads(submitted.output)['id']}"
        worker = start("worker-pi")
        wait_until(lambda: call_api(leader, path)["iteration"])
        leader.program.send_signal(signal.SIGTERM)
        leader.program.wait()
        wait_until(lambda: standby.run_probe("readinessProbe"))
        assert worker.run_probe("readinessProbe")
        wait_until(lambda: call_api(standby, path)["status"] == "COMPLETED")
        assert "Its results go to" in standby.program.output
        assert get_demand(standby) == 0

    summary = json.loads((tmp_path / "results" / "summary.json").read_text())
    assert summary["samples_seen"] == summary["dataset_size"]
