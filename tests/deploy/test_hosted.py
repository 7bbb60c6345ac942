"""The main job on servers that gradchord did not start."""

import json
from contextlib import closing

from gradchord.config.settings import get_host_port
from tests.support.service import ServiceProcess, get_loopback_flags


def test_default_job_runs_on_older_servers_and_minio_over_tls(hosted, launch, tmp_path):
    command = "coordinator", "run", "--epochs=1", "--local-workers=0", "--no-flower", "--output=results"
    worker_variables = {name: hosted[name] for name in ("GRADCHORD_BROKER_URL", "SSL_CERT_FILE")}
    launch("celery", "-A", "tasks", "worker", "-Q", "cpu", GRADCHORD_THREADS="1", **worker_variables)
    launch(*command, **hosted).wait()

    summary = json.loads((tmp_path / "results" / "summary.json").read_text())
    assert (summary["status"], summary["samples_seen"]) == ("COMPLETED", 5000)
    assert list(tmp_path.glob("results/samples/*.png"))
    assert not [name for name in ("redis", "postgres", "garage") if (tmp_path / "home" / name).exists()]


def test_certificate_of_unknown_ca_is_rejected(hosted, launch):
    for missing, server in ("SSL_CERT_FILE", "Redis"), ("AWS_CA_BUNDLE", "S3"):
        variables = {name: value for name, value in hosted.items() if name != missing}
        assert server in launch("coordinator", "up", **variables).wait(2).output


def test_url_sets_the_ca_and_member_without_it_gets_an_error(hosted, tmp_path):
    url = hosted["GRADCHORD_BROKER_URL"].removesuffix("0") + f"1?ssl_ca_certs={hosted['SSL_CERT_FILE']}"
    with closing(ServiceProcess(tmp_path, *get_loopback_flags(), GRADCHORD_BROKER_URL=url)) as cluster:
        cluster.start().add_worker("-Q", "cpu", GRADCHORD_BROKER_URL=url)
        member = cluster.add_member(cluster.create_invite("Ada"))
        cluster.wait_for_completion(
            cluster.submit({"model": "mlp", "dataset": "synthetic", "hyperparameters": {"epochs": 1}})
        )
        member.wait_for_output(f"Waiting for Redis at {get_host_port(url)}.")
        assert "certificate verify failed" in member.output
