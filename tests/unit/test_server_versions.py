"""Selecting the server versions for a home. A list of versions replaces conda-forge."""

import platform
import sys
from types import SimpleNamespace

import pytest
import rattler

from gradchord.config.errors import GradchordError, UserError
from gradchord.coordinator.servers import binaries
from gradchord.coordinator.servers.binaries import (
    GARAGE,
    POSTGRESQL,
    install_binaries,
    read_installed_versions,
)
from gradchord.coordinator.servers.versions import DATA_PATHS, select_binaries


def write_records(prefix, versions):
    (prefix / "conda-meta").mkdir(parents=True)
    for name, version in versions.items():
        (prefix / "conda-meta" / f"{name}-{version}-h0_0.json").touch()


class FakeChannel:
    def __init__(self):
        self.is_online, self.install_count = True, 0
        self.releases = {
            "garage": ["2.2.0", "2.5.0", "2.6.0", "2.7.0"],
            "postgresql": ["18.6", "18.10", "19.0"],
            "redis-server": ["8.8.0", "8.10.0"],
        }

    async def solve_specs(self, channels, specs, **options):
        if not self.is_online:
            raise RuntimeError("dns error")
        return [self.find_newest(rattler.MatchSpec(spec)) for spec in specs]

    def find_newest(self, spec):
        for version in reversed(self.releases[spec.name.normalized]):
            if rattler.VersionSpec(spec.version).matches(rattler.Version(version)):
                return SimpleNamespace(name=spec.name, version=version)
        raise RuntimeError(f"No candidates were found for {spec}")

    async def install_records(self, records, prefix, *arguments, **options):
        self.install_count += 1
        write_records(prefix, {record.name.normalized: record.version for record in records})


@pytest.fixture(autouse=True)
def channel(tmp_path, monkeypatch):
    channel = FakeChannel()
    monkeypatch.setattr(rattler, "solve", channel.solve_specs)
    monkeypatch.setattr(rattler, "install", channel.install_records)
    monkeypatch.setattr(binaries, "user_cache_path", lambda *arguments, **options: tmp_path / "cache")
    monkeypatch.setattr(binaries.os, "sync", lambda: None)
    return channel


@pytest.fixture
def directories(tmp_path):
    return {GARAGE: tmp_path / "garage", POSTGRESQL: tmp_path / "postgres"}


def create_cache_of_first_release(tmp_path, garage="2.2.0"):
    name = f"{sys.platform}-{platform.machine()}-garage2-postgresql18-redis-server8"
    prefix = tmp_path / "cache" / "programs" / name
    write_records(prefix, {"garage": garage, "postgresql": "18.6", "redis-server": "8.8.0"})
    (prefix / "complete").write_bytes(bytes(prefix))
    return prefix


def create_data(directories, *versions):
    for package, directory in directories.items():
        (directory / DATA_PATHS[package]).mkdir(parents=True)
    for directory, version in zip(directories.values(), versions, strict=False):
        (directory / "version").write_text(version)


def select_versions(directories):
    installed = read_installed_versions(select_binaries(print, directories).parent)
    versions = [installed[package.name] for package in directories]
    assert [(directory / "version").read_text().strip() for directory in directories.values()] == versions
    return versions


def test_new_home_gets_newest_supported_versions(directories):
    assert select_versions(directories) == ["2.6.0", "18.10"]
    assert read_installed_versions(install_binaries(pytest.fail).parent)["redis-server"] == "8.8.0"


def test_sufficient_cache_needs_no_network(tmp_path, channel, directories):
    create_cache_of_first_release(tmp_path)
    create_data(directories, "2.2.0", "18.4")
    channel.is_online = False
    assert select_versions(directories) == ["2.2.0", "18.6"]


def test_cache_above_supported_range_is_ignored(tmp_path, directories):
    create_cache_of_first_release(tmp_path, garage="2.7.0")
    assert select_versions(directories) == ["2.6.0", "18.10"]


@pytest.mark.parametrize("versions", [("2.5.0", "18.6"), ("2.2.0", "18.10"), ()], ids=str)
def test_data_newer_than_cache_installs_a_second_prefix(tmp_path, channel, directories, versions):
    old_prefix = create_cache_of_first_release(tmp_path)
    create_data(directories, *versions)
    assert select_versions(directories) == ["2.6.0", "18.10"]
    assert read_installed_versions(old_prefix)["garage"] == "2.2.0", "another home may be running from it"
    channel.is_online = False
    assert select_versions(directories) == ["2.6.0", "18.10"]


def test_unversioned_data_reuses_a_current_cache(tmp_path, channel, directories):
    create_cache_of_first_release(tmp_path)
    create_data(directories)
    channel.releases |= {"garage": ["2.2.0"], "postgresql": ["18.6"]}
    assert select_versions(directories) == ["2.2.0", "18.6"]
    assert channel.install_count == 0


@pytest.mark.parametrize(
    ("versions", "cached_garage", "is_online", "error_type", "message"),
    [
        (("2.6.0", "18.6"), "2.2.0", False, GradchordError, "garage 2.6.0 or later.*dns error"),
        (("2.6.9", "18.6"), "2.2.0", True, GradchordError, "garage 2.6.9 or later.*No candidates"),
        ((), "2.2.0", False, GradchordError, "write each version to .*garage/version"),
        ((), "2.7.0", True, UserError, "garage 2.7.0.*Upgrade gradchord"),
        (("2.7.0", "18.6"), "2.2.0", True, UserError, "garage 2.7.0.*Upgrade gradchord"),
        (("2.2.0", "19.0"), "2.2.0", True, UserError, "postgresql 19.0.*Upgrade gradchord"),
        (("", "18.6"), "2.2.0", True, UserError, "does not contain a version number"),
    ],
)
def test_data_is_unchanged_without_a_compatible_server(
    tmp_path, channel, directories, versions, cached_garage, is_online, error_type, message
):
    create_cache_of_first_release(tmp_path, cached_garage)
    create_data(directories, *versions)
    channel.is_online = is_online
    with pytest.raises(error_type, match=message):
        select_binaries(print, directories)
    assert tuple(path.read_text() for path in sorted(tmp_path.glob("*/version"))) == versions
