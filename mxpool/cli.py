"""The `mxpool` command."""

from __future__ import annotations

import argparse
import importlib.util
import runpy
import sys
import warnings
from pathlib import Path

from .core.errors import OperatorError


def _info(_: argparse.Namespace) -> None:
    from .info import info

    info()


def _check(arguments: argparse.Namespace) -> None:
    from .check import check

    if not check(arguments.devices):
        sys.exit(1)


def _require_mxnet() -> None:
    if not importlib.util.find_spec("mxnet"):
        sys.exit("mxpool: MXNet is not installed; install mxpool with the extra [cpu] or [cu112]")


def _run(arguments: argparse.Namespace) -> None:
    _require_mxnet()
    script = Path(arguments.script)
    if not script.is_file():
        sys.exit(f"mxpool: there is no script at {script}")
    from .acceleration import accelerate, acceleration_report

    for option in ("report", "dtype"):
        if getattr(arguments, option) and not arguments.accelerate:
            sys.exit(f"mxpool: --{option} needs --accelerate")
    accelerate(arguments.accelerate, dtype=arguments.dtype or "float32")
    sys.argv = [arguments.script, *arguments.arguments]
    sys.path[0] = str(script.resolve().parent)  # as `python script.py` has it
    try:
        runpy.run_path(arguments.script, run_name="__main__")
    finally:
        if arguments.report:
            print(acceleration_report(), file=sys.stderr)


def _shape(text: str) -> tuple[int, ...]:
    lengths = text.replace("x", ",").split(",")
    if not all(each.isdecimal() and int(each) for each in lengths):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1,3,224,224")
    return tuple(map(int, lengths))


def _warm(arguments: argparse.Namespace) -> None:
    _require_mxnet()
    from .graph import GraphError
    from .warm import warm

    try:
        print(warm(arguments.models, arguments.shapes, not arguments.inference, arguments.dtype))
    except (GraphError, OSError) as error:
        sys.exit(f"mxpool: {error}")


def _add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), help="what convolutions compute in"
    )


def _add_warm(warm: argparse.ArgumentParser) -> None:
    models = "a -symbol.json file or a zoo model's name (default: the usual kinds of layer)"
    warm.add_argument("models", nargs="*", metavar="MODEL", help=models)
    shapes = "of the first input, as 1,3,224,224; may be repeated (default: a range of RGB images)"
    warm.add_argument("--shape", dest="shapes", type=_shape, action="append", help=shapes)
    warm.add_argument("--inference", action="store_true", help="leave out the kernels of training")
    _add_dtype(warm)
    warm.set_defaults(do=_warm)


def _demo(_: argparse.Namespace) -> None:
    _require_mxnet()
    from .demo import demo

    demo()


def _choices(given: list[str] | None, default: str) -> str | dict[str, str]:
    """A lone LAYOUT, or NAME=LAYOUT for some tensors."""
    if not given or (len(given) == 1 and "=" not in given[0]):
        return given[0] if given else default
    if not all("=" in each for each in given):
        sys.exit(f"mxpool: several layouts must each be NAME=LAYOUT, but got {' and '.join(given)}")
    return dict(each.rsplit("=", 1) for each in given)


def _convert(arguments: argparse.Namespace) -> None:
    _require_mxnet()
    from .graph import GraphError, checkpoint
    from .graph.layout.options import Goal

    ends = (_choices(each, arguments.to) for each in (arguments.inputs, arguments.outputs))
    try:
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always", UserWarning)
            goal = Goal(arguments.to == "channels_last", *ends)
            paths, report = checkpoint.convert(
                arguments.graph, arguments.params, arguments.prefix, goal
            )
    except (GraphError, OSError) as error:
        sys.exit(f"mxpool: {error}")
    for note in notes:
        print(f"mxpool: warning: {note.message}", file=sys.stderr)
    text = "\n".join([str(report), *(f"wrote {path}" for path in paths)])
    print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def _add_convert(convert: argparse.ArgumentParser) -> None:
    convert.add_argument("graph", type=Path, help="a model's -symbol.json")
    convert.add_argument("params", type=Path, nargs="?", help="its .params")
    convert.add_argument("--to", required=True, choices=["channels_last", "channels_first"])
    convert.add_argument(
        "-o",
        "--output",
        dest="prefix",
        required=True,
        help="write PREFIX-symbol.json and PREFIX-0000.params, or into PREFIX if it is a directory",
    )
    for end in ("input", "output"):
        convert.add_argument(
            f"--{end}-layout",
            dest=f"{end}s",
            action="append",
            metavar="[NAME=]LAYOUT",
            help=f"of image {end}s, or of one {end}: channels_last, channels_first, unchanged, or "
            "a layout such as NHWC (default: as --to)",
        )
    convert.set_defaults(do=_convert)


def main() -> None:
    parser = argparse.ArgumentParser(prog="mxpool", description="Right and fast pooling for MXNet.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, settings and patches").set_defaults(do=_info)
    check = commands.add_parser("check", help="compare results with the reference, and report")
    check.add_argument("devices", nargs="*", metavar="DEVICE", help="cpu, gpu0, ... (default: all)")
    check.set_defaults(do=_check)
    commands.add_parser(
        "demo", help="check and time a model and layers against stock"
    ).set_defaults(do=_demo)
    run = commands.add_parser("run", help="run an unedited script with the plugin")
    run.add_argument(
        "--accelerate", action="store_true", help="run its graphs channels-last inside"
    )
    run.add_argument("--report", action="store_true", help="then print what became of each graph")
    _add_dtype(run)
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    run.set_defaults(do=_run)
    _add_warm(
        commands.add_parser("warm", help="compile the kernels that models need, ahead of time")
    )
    _add_convert(commands.add_parser("convert", help="rewrite a saved model for another layout"))
    arguments = parser.parse_args()
    try:
        arguments.do(arguments)
    except OperatorError as error:
        if arguments.command == "run":
            raise
        sys.exit(f"mxpool: {error}")
