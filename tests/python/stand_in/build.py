"""Builds stand-ins for the CUDA libraries that MXNet's wheel links to: ``build.py FOLDER``."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

NOTHING = "__attribute__((weak)) int %s() { return 0; }\n"
#: What a library exports besides what MXNet calls.
EXTRA = {"libcudart": ["kernels_launched"], "libnvrtc": ["nvrtcVersion"]}


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main(folder):
    mxnet = Path(find_spec("mxnet").origin).with_name("libmxnet.so")
    libraries = re.findall(r"NEEDED.*\[(lib(?:cu|nccl|nv).*)\]", output_of("readelf", "-d", mxnet))
    symbols = re.findall(r" U ((?:__)?(?:cu|nccl|nv)\w+)(?:@(\S+))?", output_of("nm", "-Du", mxnet))
    for library in libraries:
        unversioned = "libcuda.so.1"
        names = [name for name, version in symbols if (version or unversioned) == library]
        source, versions = folder / "nothing.c", folder / "versions"
        source.write_text("".join(NOTHING % n for n in names))
        exported = "".join(f"{name}; " for name in names + EXTRA.get(library.split(".")[0], []))
        versions.write_text(f"{library} {{ {exported and 'global:'} {exported} local: *; }};")
        sources = [source, *Path(__file__).parent.glob("*.c")]
        flags = [
            "-std=c2x",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{library},--version-script,{versions}",
        ]
        output_of("gcc", *flags, *sources, "-o", folder / library)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
