"""Machine code is kept on disk, and nothing that happens there spoils a call."""

import os
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import DEVICE, GPU_BACKENDS, in_new_process, require

import tracekern as tk
from tracekern import backends, disk


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEKERN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def scaled_sums(x, scale):
    return (x * scale).cumsum(0)


def lower(name, dtype=torch.float32):
    return tk.jit(scaled_sums, backend=require(name)).lower(torch.ones(40, dtype=dtype), 2.0)


def counting_compilations(name, patch):
    backend, compiled = backends.get(name), []
    compile = backend.compile
    patch(backend, "compile", lambda launch, *rest: compiled.append(launch.name) or compile(launch, *rest))
    return compiled


def first_calls():
    x = torch.arange(40.0, device=DEVICE)
    for name in GPU_BACKENDS:
        compiled = counting_compilations(name, setattr)
        if x.is_cuda:
            assert torch.equal(tk.jit(scaled_sums, backend=name)(x, 2.0), scaled_sums(x, 2.0))
        else:
            assert lower(name).compile()[0].cubin
        print(len(compiled), end="")


def test_a_second_process_compiles_nothing():
    require("cute")
    runs = [in_new_process(first_calls, PYTHONHASHSEED=seed) for seed in "12"]
    assert [run.stdout for run in runs] == ["11", "00"], [run.stderr for run in runs]


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_the_key_has_source_architecture_versions_and_settings(name, monkeypatch):
    lowered, compiled = lower(name), counting_compilations(name, monkeypatch.setattr)
    backend = lowered.backend
    assert lowered.compile() == lowered.compile() and len(compiled) == 1
    lower(name, torch.float64).compile()
    lowered.compile("sm_80")
    for change in (
        lambda: monkeypatch.setattr(backend, "toolchain", ("newer",)),
        lambda: monkeypatch.setattr(disk, "_PACKAGE", "newer"),
        lambda: monkeypatch.setenv(f"{backend.environment_prefix}SOME_SETTING", "1"),
    ):
        change()
        lowered.compile()
    assert len(compiled) == 6


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_damaged_machine_code_is_compiled_again(name, folder, monkeypatch):
    lowered, compiled = lower(name), counting_compilations(name, monkeypatch.setattr)
    [good] = lowered.compile()
    [entry] = folder.glob("*/*")
    entry.write_bytes(entry.read_bytes().replace(b"\x7fELF", b"\x7fELG"))
    assert [lowered.compile()[0].ptx for _ in range(2)] == [good.ptx] * 2
    assert len(compiled) == 2


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_no_cache_directory_has_to_be_writable(name, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # not even root can make a directory in a file
    for variable in ("TRACEKERN_CACHE_DIR", "TRITON_CACHE_DIR", "CUTE_DSL_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "file" / "cache"))
    assert lower(name).compile()[0].cubin


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: bytes(len(data))],
    ids=["empty", "cut", "changed", "zeroed"],
)
def test_a_damaged_entry_is_a_miss(damage, folder):
    disk.write("test", (1,), b"value")
    [entry] = folder.glob("*/*")
    assert disk.read("test", (1,)) == b"value"
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk.read("test", (1,)) is None


def test_an_entry_under_another_name_is_a_miss(folder):
    disk.write("test", (1,), "one")
    disk.write("test", (2,), "two")
    first, second = folder.glob("*/*")
    first.replace(second)
    assert disk.read("test", (1,)) is disk.read("test", (2,)) is None


def test_racing_writers_leave_a_whole_entry_at_every_moment(folder):
    values = [bytes([n]) * (100_000 + n) for n in range(4)]

    def write_then_read(turn):
        disk.write("test", (1,), values[turn % 4])
        return disk.read("test", (1,))

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write_then_read, range(200))) <= set(values)
    assert len(list(folder.glob("*/*"))) == 1


def test_the_entries_that_were_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(disk, "MOST_BYTES", 256 * 3500)
    shelf = disk._path("test", (0,)).parent
    keys = [(n,) for n in range(3000) if disk._path("test", (n,)).parent == shelf][:5]
    for age, key in enumerate(keys[:3]):
        disk.write("test", key, bytes(1000))
        os.utime(disk._path("test", key), (age, age))
    (shelf / "notes.txt").write_bytes(bytes(5000))
    assert disk.read("test", keys[0])
    disk.write("test", keys[3], bytes(1000))
    assert [bool(disk.read("test", key)) for key in keys] == [True, False, True, True, False]
    disk.write("test", keys[4], bytes(5000))  # which is over the share on its own
    assert {*shelf.iterdir()} == {disk._path("test", keys[4]), shelf / "notes.txt"}


def test_racing_writers_keep_to_the_size(folder, monkeypatch):
    monkeypatch.setattr(disk, "MOST_BYTES", 16 * 2500)
    monkeypatch.setattr(disk, "_SHELF_DIGITS", 1)

    def write_then_read(n):
        disk.write("test", (n,), bytes(1000))
        return disk.read("test", (n,))

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write_then_read, range(400))) - {None} == {bytes(1000)}
    assert 0 < sum(entry.stat().st_size for entry in folder.glob("*/*")) <= disk.MOST_BYTES


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_launcher_passes_what_a_triton_kernel_takes(dtype):
    lowered = lower("triton", dtype)
    from tracekern.backends.triton import parameter_types

    [code], types = lowered.compile(), parameter_types(lowered.kernels[0].program)
    parameters = re.search(rf"\.entry {code.entry}\((.*?)\)", code.ptx, re.DOTALL)[1]
    bits = [8 * struct.calcsize(each.replace("O", "P")) for each in types]
    assert list(map(int, re.findall(r"\.param \.[a-z](\d+)", parameters))) == bits
    assert f".reqntid {lowered.kernels[0].plan.threads}" in code.ptx


def test_cute_loads_its_object_file(tmp_path):
    lowered = lower("cute")
    [kernel], [code] = lowered.kernels, lowered.compile()
    launcher = lowered.backend.load(kernel, code, DEVICE, tmp_path)
    with pytest.raises(TypeError, match=f"Expects {2 + len(kernel.program.pointers + kernel.program.scalars)} param"):
        launcher()


def test_kernels_that_compile_together_get_the_code_that_each_gets_alone(tmp_path, monkeypatch):
    lowered = tk.jit(lambda x: x.cumsum(0).cumprod(1).sort().values.exp(), backend=require("triton")).lower(
        torch.ones(99, 999)
    )
    together = lowered.compile()
    monkeypatch.setenv("TRACEKERN_CACHE_DIR", str(tmp_path / "other"))
    alone = [lowered.backend.machine_codes([kernel], 90)[0] for kernel in lowered.kernels]
    assert len(together) > 1 and [code.ptx for code in together] == [code.ptx for code in alone]
