"""The kernels' cache on disk: never a wrong kernel, and at worst a compile."""

import shutil
import textwrap
from pathlib import Path

import pytest
from processes import finish, script, start

import mxpool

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
    shutil.copytree(package / "cache", tmp_path / "kept")
    yield package / "cache"
    shutil.rmtree(package / "cache")
    shutil.move(tmp_path / "kept", package / "cache")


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


@pytest.mark.parametrize(("files", "kept"), [("*.nbi", 0.5), ("*.nbc", 0.5), ("*.nb?", 0)])
def test_truncated_files(files, kept, package, cache):
    for file in cache.rglob(files):
        file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    assert run(package) == "3.0 True"


def test_another_processor_gets_its_own_kernels(package, cache):
    assert run(package, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+sse2") == "3.0 True"
    assert run(package) == "3.0 False"


def test_another_version_gets_its_own_kernels(package, cache):
    """Numba itself would notice a change only in the file that holds the kernel."""
    reducers = package / "mxpool/ops/cpu/reducers.py"
    original = reducers.read_text()
    try:
        reducers.write_text(original.replace("target.put(state[0])", "target.put(state[0] * 2)"))
        assert run(package) == "6.0 True"
    finally:
        reducers.write_text(original)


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
