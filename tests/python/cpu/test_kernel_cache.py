"""The kernels' cache on disk: never a wrong kernel, and at worst a compile."""

import shutil
import textwrap
from pathlib import Path

import pytest
from processes import finish, script, start

import mxpool
from mxpool.core import launch
from mxpool.core.dtypes import DTYPES
from mxpool.jit import sources, sweep
from mxpool.jit.compiler import native
from mxpool.ops.norm import kernels as normalize
from mxpool.ops.pooling.cpu import kernels, unpool

#: Prints a result, and whether it compiled.
POOL = """
    import sys
    sys.modules["mxnet"] = None
    import mxpool
    from numba.core import event
    with event.install_recorder("numba:run_pass") as passes:
        y = mxpool.ops.pool([[[1.0, 2.0]]], kernel=2, pool_type=sys.argv[1])
    print(y.item(), bool(passes.buffer))
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A copy of the package, with a sum in its cache."""
    folder = tmp_path_factory.mktemp("package")
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(mxpool.__file__).parent, folder / "mxpool", ignore=ignored)
    assert run(folder) == "3.0 True"
    return folder


@pytest.fixture
def cache(package, tmp_path):
    """The folder of a cache that a test may spoil, which is mended afterwards."""
    shutil.copytree(package / "cache", tmp_path / "saved")
    yield package / "cache"
    shutil.rmtree(package / "cache")
    shutil.move(tmp_path / "saved", package / "cache")


def run(package, **environment):
    environment = {"NUMBA_CACHE_DIR": package / "cache", **environment}
    return script(POOL, "sum", cwd=package, **environment).strip()


def test_eight_processes_start_at_once(tmp_path):
    expected = {"sum": "3.0", "avg": "1.5"}
    racing = [
        (kind, start("-c", textwrap.dedent(POOL), kind, NUMBA_CACHE_DIR=tmp_path))
        for kind in [*expected] * 4
    ]
    for kind, process in racing:
        assert finish(process).split()[0] == expected[kind]
    for kind, value in expected.items():
        assert script(POOL, kind, NUMBA_CACHE_DIR=tmp_path) == f"{value} False\n"


def test_a_warm_cache_saves_the_compile(package):
    assert run(package) == "3.0 False"


def zero_a_sector(contents):
    starts = (each.index(b"\x7fELF") + 64 for each in contents)
    return [c[:at] + bytes(512) + c[at + 512 :] for c, at in zip(contents, starts, strict=True)]


DAMAGE = {
    "zeroed sector": zero_a_sector,
    "flipped bit": lambda contents: [c[:999] + bytes([c[999] ^ 1]) + c[1000:] for c in contents],
    "truncated": lambda contents: [each[: len(each) // 2] for each in contents],
    "emptied": lambda contents: [b""] * len(contents),
    "swapped": lambda contents: contents[1:] + contents[:1],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_one_compile(damage, package, cache):
    files = sorted(cache.rglob("*.nb?"), key=lambda file: file.stat().st_size)[:2]
    for file, content in zip(files, DAMAGE[damage]([*map(Path.read_bytes, files)]), strict=True):
        file.write_bytes(content)
    assert run(package) == "3.0 True"
    assert run(package) == "3.0 False"


def test_a_file_that_cannot_be_replaced(package, cache):
    file = min(cache.rglob("*.nbc"), key=lambda file: file.stat().st_size)
    file.unlink()
    file.mkdir()
    assert run(package) == "3.0 True"


def test_another_processor_gets_its_own_kernels(package, cache):
    assert run(package, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+sse2") == "3.0 True"
    assert run(package) == "3.0 False"


def test_another_version_gets_its_own_kernels(package, cache):
    """Numba itself would notice a change only in the file that holds the kernel."""
    reducers = package / "mxpool/ops/pooling/cpu/reducers.py"
    original = reducers.read_text()
    try:
        reducers.write_text(original.replace("target.put(state[0])", "target.put(state[0] * 2)"))
        assert run(package) == "6.0 True"
    finally:
        reducers.write_text(original)


def test_sources_that_a_kernel_is_not_made_from_may_change(package, cache):
    others = [*package.rglob("cuda/*.py"), *package.rglob("convolution/**/*.py")]
    others += package.rglob("graph/**/*.py")
    assert others
    for file in others:
        file.write_text(file.read_text() + "# changed\n")
    assert run(package) == "3.0 False"


def test_a_kernel_is_made_from_its_key_and_from_imported_constants():
    key = sweep._KernelKey(normalize.apply, DTYPES["float32"])
    assert normalize.__name__ not in sources.modules_of(sweep.sweep)
    assert {normalize.__name__, launch.__name__} <= set(sources.modules_of((1, key)))


@pytest.mark.parametrize("kernel", [kernels.across_channels, unpool.unpool])
def test_a_pooling_kernel_is_made_from_no_other_backend_or_family(kernel):
    folders = {name.rpartition(".")[0] for name in sources.modules_of((native, kernel))}
    assert folders == {"mxpool.core", "mxpool.jit", "mxpool.ops.pooling", "mxpool.ops.pooling.cpu"}


def test_nowhere_to_write(package):
    """Files stand where the folders would go, which stops root too."""
    blocked = [
        folder / "__pycache__"
        for folder in package.glob("mxpool/**/")
        if folder.name != "__pycache__"
    ]
    for each in blocked:
        shutil.rmtree(each, ignore_errors=True)
        each.touch()
    try:
        assert run(package, NUMBA_CACHE_DIR=blocked[0], XDG_CACHE_HOME=blocked[0]) == "3.0 True"
    finally:
        for each in blocked:
            each.unlink()
