"""Field files: what they keep, and what is said of those that are not whole."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors import safe_open

import torchvf
from torchvf.fields import storage


@pytest.fixture(scope="module")
def field():
    y, t, _ = torchvf.systems.pendulum().sample(20, 40)
    data = torchvf.Trajectories(y, t, names=["θ", "$rate$"], periods={"θ": 2 * torch.pi})
    return torchvf.KNNField(seed=3).fit(data)


@pytest.fixture
def path(field, tmp_path):
    field.save(tmp_path / "field.safetensors")
    return tmp_path / "field.safetensors"


def rewrite(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | changes
    path.write_bytes(safetensors.torch.save(safetensors.torch.load_file(path), metadata))


def test_names_periods_and_settings_are_kept(field, path):
    loaded = torchvf.load(path)
    assert (loaded.layout, loaded.seed, str(loaded.report)) == (field.layout, 3, str(field.report))


def test_a_loaded_field_outlives_its_file(field, path):
    loaded = torchvf.load(path)
    path.write_bytes(b"")
    assert loaded([0.1, 0.2]).equal(field([0.1, 0.2]))


def test_a_failed_save_leaves_the_earlier_file_and_nothing_else(field, path, monkeypatch):
    def fill_the_disk(file, content):
        with file.open("wb") as stream:
            stream.write(content[:100])
        raise OSError("no space left")

    before = path.read_bytes()
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        field.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("length", [0, 5, 300, -1])
def test_a_truncated_file_is_named(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        torchvf.load(path)


def test_a_changed_byte_is_noticed(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        torchvf.load(path)


@pytest.mark.parametrize("write", [torch.save, safetensors.torch.save_file])
def test_a_foreign_file_is_named(path, write):
    write({"weight": torch.ones(3)}, path)
    with pytest.raises(ValueError, match="not a file written by"):
        torchvf.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"torchvf": "99"}, "newer release"),
        ({"estimator": "load"}, "not a file written by"),
        ({"settings": '{"colour": 1}'}, "damaged"),
    ],
)
def test_unknown_metadata_are_refused(path, changes, message):
    rewrite(path, **changes)
    with pytest.raises(ValueError, match=message):
        torchvf.load(path)


def test_missing_files_and_folders_are_named(field, tmp_path):
    with pytest.raises(FileNotFoundError, match="no file"):
        torchvf.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="no folder"):
        field.save(tmp_path / "absent" / "field.safetensors")


def test_a_users_class_may_share_a_name_with_ours(field, path):
    class Patches(torchvf.MLP):
        pass

    assert torchvf.load(path)([0.1, 0.2]).equal(field([0.1, 0.2]))


def test_a_state_dict_from_a_newer_release_is_refused(field):
    state = field.state_dict()
    text = bytes(state["_extra_state"].tolist()).replace(b'"format": ', b'"format": 9')
    state["_extra_state"] = torch.tensor(list(text), dtype=torch.uint8)
    with pytest.raises(ValueError, match="newer release"):
        torchvf.KNNField().load_state_dict(state)


def test_the_fences_constants_travel_in_the_file(path):
    changed = torchvf.load(path)
    before = changed([0.0, 50.0])
    changed.envelope.fence.pull *= 2
    changed.save(path)
    assert torchvf.load(path)([0.0, 50.0]).equal(changed([0.0, 50.0]))
    assert changed([0.0, 50.0])[1] < before[1]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_save_keeps_the_earlier_files_permissions(field, path, mode):
    path.chmod(mode)
    field.save(path)
    assert path.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_earlier_file_and_no_draft(tmp_path, ending):
    (path := tmp_path / "field").write_text("earlier")
    script = f"""
import signal, sys
from torchvf.data.writing import replacing
signal.signal(signal.SIGINT, signal.default_int_handler)
with replacing(sys.argv[1]) as draft:
    draft.write_text("half")
    signal.raise_signal({ending})
"""
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True)
    assert result.returncode == -ending
    assert [item.read_text() for item in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("sizes", [[2, 20_000, 20_000, 2], [2] * 50_000])
def test_sizes_that_the_tensors_do_not_have_are_refused_before_they_are_built(field, path, sizes):
    torchvf.ResidualField(field).save(path)
    state = safetensors.torch.load(path.read_bytes())
    claim = json.loads(bytes(state["net._extra_state"].tolist())) | {"sizes": sizes}
    state["net._extra_state"] = torch.tensor(list(json.dumps(claim).encode()), dtype=torch.uint8)
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {"checksum": storage._checksum(state)}
    path.write_bytes(safetensors.torch.save(state, metadata))
    with pytest.raises(ValueError, match="claims sizes"):
        torchvf.load(path)
