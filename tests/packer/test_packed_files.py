"""What becomes of a packed model's files: mapped, paged, damaged or left unfinished."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from outrider import resources
from outrider.executor.cluster import joining
from outrider.loading import pager
from outrider.loading.origin import MANIFEST
from outrider.loading.packed import read_manifest
from outrider.loading.repository import Repository
from outrider.packer.folder import staged
from outrider.packer.writer import TensorWriter
from support import tiny_models
from support.helpers import complete, edit_json
from support.packing import PARAMS, bits_of, open_model, pack, said_by


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_models.make("mixtral", tmp_path_factory.mktemp("source"), num_hidden_layers=2)


@pytest.fixture
def packed(source, tmp_path):
    return pack(source, tmp_path / "packed")


def tensors_of(folder):
    return read_manifest(Repository(str(folder))).tensors


def flip_a_bit(folder, name):
    tensor = tensors_of(folder)[name]
    data = bytearray((folder / tensor.file).read_bytes())
    data[tensor.offset + tensor.size // 2] ^= 1
    (folder / tensor.file).write_bytes(data)


def test_matrices_are_multiplied_in_the_files_own_pages(packed):
    with open_model(packed, enable_prefix_caching=False) as llm:
        before = bits_of(llm)
        for name, tensor in tensors_of(packed).items():
            if ".w2." in name:
                with (packed / tensor.file).open("r+b") as file:
                    file.seek(tensor.offset)
                    file.write(bytes(tensor.size))
        assert bits_of(llm) != before
        maps = [x for x in psutil.Process().memory_maps(grouped=False) if str(packed) in x.path]
        assert maps and {each.perms for each in maps} == {"r--s"}


def test_only_the_chosen_experts_are_read(packed, monkeypatch):
    asked = []
    monkeypatch.setattr(pager, "start_reading", lambda data: asked.append(data.data_ptr()))
    monkeypatch.setattr(resources, "free_memory", lambda: 1000)
    with open_model(packed, check_memory=False) as llm:
        assert not asked
        complete(llm, [7], PARAMS.replace(max_tokens=1))
    assert len(set(asked)) == 2 * 2 * 3  # layers, experts chosen, and an expert's matrices


def test_short_of_memory_the_bits_are_the_same(source, packed, monkeypatch):
    expected, size = said_by(source), sum(x.stat().st_size for x in packed.glob("*.bin"))
    monkeypatch.setattr(resources, "free_memory", lambda: size // 2)
    assert said_by(packed, check_memory=False) == expected


def test_only_what_stays_mapped_is_taken_from_the_caches_memory(packed):
    def mapped_bytes(**options):
        with open_model(packed, **options) as llm:
            return llm._engine.executor.first.runner.mapped_bytes

    tensors = tensors_of(packed)
    dense = sum(x.size for name, x in tensors.items() if x.in_panels and ".experts." not in name)
    routers = 2 * 8 * 64 * 4  # which are padded to a panel in the file, and are never quantised
    assert mapped_bytes() == dense - routers
    assert mapped_bytes(tensor_parallel_size=2) == (dense - 2 * routers) // 2 + routers
    assert mapped_bytes(quantization="int4") == routers


def test_nodes_tell_two_packs_of_one_config_apart(source, packed, tmp_path):
    other = pack(
        tiny_models.make("mixtral", tmp_path / "s", 1, num_hidden_layers=2), tmp_path / "p"
    )
    same = pack(source, tmp_path / "same")
    a, b, c = (joining._describe(Repository(str(each)), "") for each in (packed, same, other))
    assert a == b != c


def test_a_damaged_dense_weight_is_refused_at_load(packed):
    flip_a_bit(packed, name := "model.layers.1.self_attn.o_proj.weight")
    with pytest.raises(ValueError, match=f"layer-001.bin is damaged: {name} fails its checksum"):
        open_model(packed)


def test_a_damaged_expert_is_never_used(packed):
    for name in tensors_of(packed):
        if name.startswith("model.layers.1.") and ".w3." in name:
            flip_a_bit(packed, name)
    with pytest.raises(
        Exception, match=r"layer-001.bin is damaged: .*w3.weight fails its checksum"
    ):
        said_by(packed)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "layer-000.bin", 9000), "layer-000.bin"),
        (lambda folder: (folder / "head.bin").unlink(), "lacks the shards head.bin"),
        (lambda folder: os.truncate(folder / MANIFEST, 500), "packed.json is damaged"),
        (lambda folder: edit_json(folder / MANIFEST, checksum=1), "fails its checksum"),
        (lambda folder: edit_json(folder / MANIFEST, format=2), "packed in format 2"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(packed, damage, message):
    damage(packed)
    with pytest.raises(ValueError, match=message):
        open_model(packed)


def test_an_interrupted_pack_leaves_nothing(source, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(TensorWriter, "files", interrupt)
    assert not pack(source, tmp_path / "packed").exists()


def test_a_killed_pack_is_not_taken_for_whole_and_can_be_run_again(source, tmp_path):
    script = (
        "import os, signal; from outrider.packer.writer import TensorWriter; "
        "TensorWriter.files = lambda self: os.kill(os.getpid(), signal.SIGKILL); "
        "from outrider.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "pack", source, "--output", tmp_path]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    with pytest.raises(ValueError, match="only partly packed"):
        open_model(tmp_path)
    assert said_by(pack(source, tmp_path)) == said_by(source)


def test_nothing_is_overwritten(source, packed, tmp_path):
    before = json.loads((packed / MANIFEST).read_text())
    for output in (packed, source, source / "config.json"):
        with pytest.raises(ValueError, match=r"is not empty|is a file"):
            pack(source, output, "--quantization", "int4")
    assert json.loads((packed / MANIFEST).read_text()) == before
    with staged(tmp_path / "busy"), pytest.raises(ValueError, match="another process"):
        pack(source, tmp_path / "busy")


def test_a_full_disk_is_refused_before_writing(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(ValueError, match="the packed model takes"):
        pack(source, tmp_path / "packed")
    assert not (tmp_path / "packed").exists()
