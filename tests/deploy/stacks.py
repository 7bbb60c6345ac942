"""Running the Pulumi program on Pulumi's mocks."""

import asyncio
import json
import runpy
from concurrent.futures import ThreadPoolExecutor

import pulumi
import pytest
from ruamel.yaml import YAML

from tests.support.processes import ROOT

GCP = ROOT / "deploy" / "gcp"
EXTERNAL_COORDINATOR = {"coordinatorHost": "lab.example.org", "coordinatorSsh": "train@lab.example.org:2222"}


# The provider emits the first warning when it is imported. A deprecated field is still an error.
# Python emits the second when Pulumi looks up a line of a program that runpy runs.
IGNORE_DEPRECATIONS = pytest.mark.filterwarnings(
    r"ignore:gcp\.\S+ has been deprecated:DeprecationWarning",
    "ignore:Module globals is missing a __spec__.loader:DeprecationWarning",
)


class Provider(pulumi.runtime.Mocks):
    def __init__(self):
        self.resources, self.exports = [], {}

    def new_resource(self, args):
        self.resources.append((args.typ.rpartition(":")[2], args.inputs))
        state = {"name": args.name, "email": f"{args.name}@example.org"} | args.inputs
        if "networkInterfaces" in state:
            state["networkInterfaces"] = [{"networkIp": "127.0.0.1"}]
        return args.name, state

    def call(self, args):
        raise AssertionError(args.token)

    def list_resources(self, kind):
        return [inputs for each, inputs in self.resources if each == kind]


def deploy_stack(stack, **changes):
    config = YAML(typ="safe").load(GCP / f"Pulumi.{stack}.yaml")["config"]
    config |= {f"gradchord:{key}": value for key, value in changes.items()}
    provider, loop, second = Provider(), asyncio.new_event_loop(), asyncio.new_event_loop()
    # The mocks would create an event loop in each thread, and close none.
    loop.set_default_executor(ThreadPoolExecutor(1, initializer=asyncio.set_event_loop, initargs=[second]))
    asyncio.set_event_loop(loop)
    try:
        pulumi.runtime.set_mocks(provider, project="gradchord", stack=stack)
        pulumi.runtime.set_all_config({key: json.dumps(value).strip('"') for key, value in config.items()})

        @pulumi.runtime.test
        def program():
            runpy.run_path(str(GCP / "__main__.py"))
            exports = pulumi.runtime.get_root_resource().outputs
            return pulumi.Output.from_input(exports).apply(provider.exports.update)

        program()
    except BaseException:
        for task in asyncio.all_tasks(loop):  # one may be blocked on a failed resource
            task.cancel()
        raise
    finally:
        loop.run_until_complete(
            asyncio.gather(*asyncio.all_tasks(loop), asyncio.sleep(0), return_exceptions=True)
        )
        pulumi.runtime.settings.set_root_resource(None)
        asyncio.set_event_loop(None)
        loop.close()
        second.close()
    return provider
