"""Builds the bridge. All metadata is in pyproject.toml."""

from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

# The build requirement is only located. Importing it fails on a recent NumPy.
MXNET = Path(find_spec("mxnet").origin).parent
NATIVE = Path("mxpool/native")

bridge = Extension(
    "mxpool.native._bridge",
    sources=sorted(map(str, NATIVE.glob("*/*.cc"))),
    depends=sorted(map(str, NATIVE.glob("*/*.h"))),
    library_dirs=[str(MXNET)],
    libraries=["mxnet"],
    extra_compile_args=[
        *(f"-isystem{MXNET / folder}" for folder in ("include", "include/mkldnn")),
        *("-std=c++17", "-O2", "-g0", "-fopenmp", "-fvisibility=hidden"),
        f"-include{NATIVE / 'abi/abi.h'}",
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
