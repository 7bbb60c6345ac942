"""A file in a newer format is rejected. The cases that need servers are in tests/stored."""

import pytest
import torch

from gradchord.config.formats import UnsupportedFormatError
from gradchord.tasks.shards import pack_shard, unpack_shard
from tests.stored.fixtures import write_newer_model


@pytest.mark.parametrize("command", ["export", "generate"])
def test_newer_model_file_is_rejected(launch, tmp_path, command):
    write_newer_model(tmp_path)
    assert "newer gradchord" in launch("coordinator", command, ".", "--output=new").wait(2).output
    assert not (tmp_path / "new").exists()


def test_newer_shard_is_rejected():
    shard = pack_shard((torch.ones(2), torch.zeros(2)))
    assert unpack_shard(shard)[0].tolist() == [1, 1]
    with pytest.raises(UnsupportedFormatError, match="its format is 999"):
        unpack_shard(b"gradchord shard 999\nunknown content")
