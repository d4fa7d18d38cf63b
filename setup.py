"""Builds the bridge. All metadata is in pyproject.toml."""

from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

# The build requirement is only located. Importing it fails on a recent NumPy.
MXNET = Path(find_spec("mxnet").origin).parent
BRIDGE = Path("src/mxpool/native/bridge")

# As the wheels were built, less whatever needs a header that they do not ship.
MACROS = {
    "_GLIBCXX_USE_CXX11_ABI": 0,
    "MXNET_USE_MKLDNN": 1,
    "MSHADOW_STAND_ALONE": 1,
    "MSHADOW_USE_CBLAS": 0,
    "MSHADOW_USE_CUDA": 0,
    "MSHADOW_USE_F16C": 0,
    "MSHADOW_USE_MKL": 0,
}

bridge = Extension(
    "mxpool.native._bridge",
    sources=sorted(map(str, BRIDGE.glob("*.cc"))),
    depends=sorted(map(str, BRIDGE.glob("*.h"))),
    define_macros=[(name, str(value)) for name, value in MACROS.items()],
    library_dirs=[str(MXNET)],
    libraries=["mxnet"],
    extra_compile_args=[
        *(f"-isystem{MXNET / folder}" for folder in ("include", "include/mkldnn")),
        *("-std=c++14", "-O2", "-g0", "-fopenmp", "-fvisibility=hidden"),
        *("-fno-strict-aliasing", "-fno-access-control"),  # abi.h reaches into MXNet's objects
    ],
    extra_link_args=["-fopenmp", "-Wl,-Bsymbolic"],
)


class BuildWithStartupFile(build_py):
    def run(self) -> None:
        super().run()
        # An editable install takes nothing from build_lib.
        install = self.get_finalized_command("install")
        folder = Path(install.install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "mxpool.pth").write_text("import _mxpool_numpy_aliases\n")


setup(ext_modules=[bridge], cmdclass={"build_py": BuildWithStartupFile})
