"""The dashboard in Chromium, against a running service."""

import json
import re
import shutil
import socket
from functools import partial
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.acceptance.job_specs import ENDLESS_JOB, SHORT_JOB

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
PHONE_VIEWPORT = {"width": 390, "height": 844}
JOB_MARKUP = '<img class="injected" src=x onerror="alert(1)">'
MEMBER_MARKUP = '<b class="injected">Ada</b>'
HOST_MARKUP = '<i class="injected">pi</i>'
GAN_JOB = {
    "model": {"name": "dcgan", "width": 8},
    "dataset": "fashion-sample",
    "hyperparameters": {"epochs": 1000},
    "distributed": {"batches_per_work_unit": 2, "num_workunits_per_update": 1},
    "sample_interval": 1,
}
READ_PIXELS_SCRIPT = """image => {
    const canvas = document.createElement("canvas");
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL();
}"""


def set_hostname(name):
    socket.gethostname = lambda: name


@pytest.fixture(scope="module")
def member_invite(shared_gateway_service):
    return shared_gateway_service.create_invite(MEMBER_MARKUP)


@pytest.fixture(scope="module")
def shared_service(shared_gateway_service, member_invite):
    shared_gateway_service.add_worker("-Q", "cpu")
    shared_gateway_service.add_member(member_invite, inject_fault=partial(set_hostname, HOST_MARKUP))
    shared_gateway_service.wait_for_workers(2)
    return shared_gateway_service


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "The dashboard's tests need `chromium` on the PATH. Install it: apt install chromium"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser, service):
    """In every test, the page must request only its origin, render no injected markup, and log no error."""
    origin = service.settings.get_web_url()
    with browser.new_context(base_url=origin) as context:
        page, urls = context.new_page(), []
        page.errors = []
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.on("websocket", lambda stream: urls.append(stream.url.replace("ws", "http", 1)))
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        yield page
        assert_no_injected_markup(page)
    assert not page.errors
    assert urls and all(url.startswith(f"{origin}/") for url in urls)
    assert not [url for url in urls if "token" in url.partition("#")[0]]


def open_dashboard(page, service, route=""):
    page.goto(f"/#token={service.settings.get_api_token()}")
    expect(page.get_by_role("region", name="Jobs")).to_be_visible()
    assert service.settings.get_api_token() not in page.url
    page.goto(f"/#/{route}")


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def assert_no_injected_markup(page):
    assert not page.locator(".injected").count()


def assert_plot_gains_points(plot):
    expect(plot).to_have_attribute("data-points", re.compile("^[1-9]"))
    initial_point_count = int(plot.get_attribute("data-points"))
    expect(plot).not_to_have_attribute("data-points", str(initial_point_count))
    assert int(plot.get_attribute("data-points")) > initial_point_count


def assert_fits_phone_viewport(page):
    original_viewport = page.viewport_size
    page.set_viewport_size(PHONE_VIEWPORT)
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    page.set_viewport_size(original_viewport)


def test_job_page_updates_and_controls_job(page, service):
    job_id = service.submit(ENDLESS_JOB | {"name": JOB_MARKUP})
    open_dashboard(page, service)
    page.get_by_role("link", name=JOB_MARKUP).click()
    status_badge = page.locator(".title .badge")
    expect(page.get_by_role("heading", level=1)).to_have_text(JOB_MARKUP)
    assert_plot_gains_points(page.locator(".loss .plot"))
    assert_plot_gains_points(page.locator(".throughput .plot"))
    expect(page.locator(".timing dl .compute")).to_contain_text("%")
    expect(page.locator(".log")).to_contain_text(f"Joining job {JOB_MARKUP}")
    assert_fits_phone_viewport(page)

    get_button(page, "Pause").click()
    expect(status_badge).to_have_text("Paused")
    assert service.get_job(job_id)["status"] == "PAUSED"
    page.once("dialog", lambda dialog: dialog.dismiss())
    get_button(page, "Cancel").click()
    get_button(page, "Resume").click()
    expect(status_badge).to_have_text("Running")
    page.once("dialog", lambda dialog: dialog.accept())
    get_button(page, "Cancel").click()
    expect(status_badge).to_have_text("Cancelled")
    expect(get_button(page, "Cancel")).to_be_hidden()

    job = service.get_job(job_id)
    expect(page.locator(".loss .plot")).to_have_attribute("data-points", str(job["iteration"]))
    expect(page.locator(".evaluation")).to_contain_text("accuracy")
    with page.expect_download() as download:
        get_button(page, "model.safetensors").click()
    assert download.value.path().read_bytes() == Path(job["output"], "model.safetensors").read_bytes()
    expect(page.locator("#lost")).to_be_hidden()


def test_slider_selects_sample_image(page, service):
    job_id = service.submit(GAN_JOB)
    service.wait_for_job(job_id, lambda job: job["iteration"] >= 4)
    service.cancel_all_jobs()
    open_dashboard(page, service, f"jobs/{job_id}")
    image = page.locator(".samples img")
    expect(image).to_have_attribute("alt", f"Samples at iteration {service.get_job(job_id)['iteration']}")
    newest_pixels = image.evaluate(READ_PIXELS_SCRIPT)
    page.get_by_role("slider").press("Home")
    expect(image).to_have_attribute("alt", "Samples at iteration 1")
    assert image.evaluate(READ_PIXELS_SCRIPT) != newest_pixels
    assert_fits_phone_viewport(page)


def test_sweep_ranking_and_trial_comparison(page, service):
    sweep = {"name": JOB_MARKUP, "job": SHORT_JOB, "grid": {"hyperparameters.lr": [1e-6, 0.01]}}
    service.call_api("/api/sweeps", sweep | {"maximize": "accuracy"})
    open_dashboard(page, service, "sweeps")
    page.get_by_role("link", name=JOB_MARKUP).click()
    expect(page.locator(".title .badge")).to_have_text("Completed")
    expect(page.locator(".ranking tbody th")).to_have_text(["Trial 2", "Trial 1"])
    assert_fits_phone_viewport(page)

    page.get_by_role("link", name="Compare the best 2").click()
    expect(page.locator(".legend span")).to_have_text([f"{JOB_MARKUP}-2", f"{JOB_MARKUP}-1"])
    expect(page.locator(".differences thead")).to_contain_text("hyperparameters.lr")
    expect(page.locator(".differences thead")).not_to_contain_text("hyperparameters.epochs")
    page.get_by_label("Metric").select_option("accuracy")
    best_accuracy, second_accuracy = map(float, page.locator(".legend strong").all_text_contents())
    assert 1 >= best_accuracy > second_accuracy
    assert_fits_phone_viewport(page)
    assert_no_injected_markup(page)

    page.get_by_role("link", name="Overview").click()
    for trial_number in 1, 2:
        page.get_by_role("checkbox", name=f"Compare {JOB_MARKUP}-{trial_number}").check()
    get_button(page, "Compare 2 jobs").click()
    expect(page.locator(".legend span")).to_have_text([f"{JOB_MARKUP}-1", f"{JOB_MARKUP}-2"])


def test_member_sign_in_is_read_only(page, service, member_invite):
    service.submit(ENDLESS_JOB | {"name": "gpu-job", "resources": {"queues": "gpu"}})
    page.goto("/")
    page.get_by_label("Token or invite").fill(f'"{member_invite}"')
    get_button(page, "Sign in").click()
    expect(page.locator(".leaderboard .name")).to_have_text(MEMBER_MARKUP)
    expect(page.locator(".workers")).to_contain_text(HOST_MARKUP)
    assert_fits_phone_viewport(page)
    assert_no_injected_markup(page)

    page.get_by_role("link", name="gpu-job").click()
    expect(page.locator(".title .badge")).to_have_text("Queued")
    expect(page.locator("p.about")).to_contain_text("mlp · ")
    expect(page.get_by_text("Waiting for a worker on gpu")).to_be_visible()
    assert not page.get_by_role("button", name=re.compile("Pause|Resume|Cancel")).count()
    page.goto(f"/#/jobs/{service.submit({'script': 'missing.py'})}")
    expect(page.locator("p.about")).to_contain_text("a script · ")
    page.go_back()
    get_button(page, "Sign out").click()
    page.reload()
    page.get_by_label("Token or invite").fill(service.settings.get_api_token())
    get_button(page, "Sign in").click()
    expect(get_button(page, "Pause")).to_be_visible()


@pytest.mark.parametrize("token", ["wrong", "wrong,(é)", "{metrics_token}"])
def test_rejected_token_shows_sign_in_form(page, service, token):
    page.goto(f"/#token={token.format(metrics_token=service.settings.get_metrics_token())}")
    expect(page.get_by_text("was not accepted")).to_be_visible()
    expect(page.get_by_label("Token or invite")).to_be_focused()
    assert "wrong" not in page.url
    assert_fits_phone_viewport(page)
    assert all(re.search("40[13]", error) for error in page.errors)
    page.errors.clear()


def test_closed_stream_is_reported_and_resumes_from_cursor(page, service):
    job_id, streams, cursors = service.submit(ENDLESS_JOB), [], []

    def proxy_stream(stream):
        def forward_message(message):
            cursors.append(json.loads(message).get("cursor"))
            stream.send(message)

        streams.append(stream)
        stream.connect_to_server().on_message(forward_message)

    page.route_web_socket(re.compile("/api/jobs/"), proxy_stream)
    open_dashboard(page, service, f"jobs/{job_id}")
    loss_plot = page.locator(".loss .plot")
    assert_plot_gains_points(loss_plot)
    streams[0].close(code=3000)
    expect(page.get_by_text("Connection lost")).to_be_visible()
    expect(page.get_by_text("Connection lost")).to_be_hidden()
    assert re.search("after=([^&]+)", streams[1].url)[1] in cursors
    service.cancel_all_jobs()
    expect(loss_plot).to_have_attribute("data-points", str(service.get_job(job_id)["iteration"]))
