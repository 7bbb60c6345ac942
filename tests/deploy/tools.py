"""Programs that the tests need from conda-forge. `python -m tests.deploy.tools` installs all of them."""

from gradchord.coordinator.servers import nginx
from gradchord.coordinator.servers.binaries import SERVERS, Package, install_binaries

# A linter's minor releases add checks, so its range is one minor version.
PACKAGES = {
    "actionlint": Package("actionlint", "1.7", "1.8"),
    "docker-compose": Package("docker-compose", "5", "6"),
    "kustomize": Package("kustomize", "5", "6"),
    "minio": Package("minio-server", "2025", "2026"),
    "openssl": Package("openssl", "3", "4"),
    "postgres": Package("postgresql", "15", "16"),
    "redis-server": Package("redis-server", "7.0", "7.1"),
    "shellcheck": Package("shellcheck", "0.11", "0.12"),
}


def find_tool(name):
    programs = install_binaries(print, (PACKAGES[name],))
    # Compose is packaged as a plugin of Docker's client, though it also runs alone.
    return next(path for path in (programs / name, *programs.parent.rglob(name)) if path.is_file())


if __name__ == "__main__":
    for packages in SERVERS, nginx.PACKAGES, *((package,) for package in PACKAGES.values()):
        install_binaries(print, packages)
