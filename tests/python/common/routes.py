"""Runs a random model channels-last by every route, against its history in float64.

As a script it takes the first seed and the one to stop before, and prints those that disagree.
A third argument is one of `WAYS`, such as ``accelerate``.
"""

import ctypes
import multiprocessing
import sys
import warnings

import mxnet as mx
import numpy as np
from models import assert_near
from processes import start
from random_graphs import MODES, draw_model, run_pass, write

import mxpool
from mxpool.graph import estimates, precision


class Net(mx.gluon.HybridBlock):
    def __init__(self, model):
        super().__init__(prefix="")
        self.model = model
        for name, value in (model.parameters | model.statistics).items():
            request = model.grad_req.get(name, "null")
            setattr(self, name, self.params.get(name, shape=value.shape, grad_req=request))
        self.initialize(mx.init.Zero())

    def hybrid_forward(self, F, *inputs, **parameters):
        return self.model(F, dict(zip(self.model.inputs, inputs, strict=True)) | parameters)


class Gluon:
    """A route has `arrays` and `gradients` by name, and runs a pass on what the arrays hold."""

    modes = tuple(MODES)

    def __init__(self, block, inputs, grad_req):
        self.block, self.inputs = (
            block,
            {name: mx.nd.zeros(shape) for name, shape in inputs.items()},
        )
        for name, array in self.inputs.items():
            if grad_req[name] != "null":
                array.attach_grad(grad_req[name])
        self.arrays = self.inputs | {k: v.data() for k, v in block.collect_params().items()}
        self.gradients = {k: self.arrays[k].grad for k, v in grad_req.items() if v != "null"}

    def run(self, mode, heads):
        return run_pass(lambda: self.block(*self.inputs.values()), mode, heads)


class Bind:
    """Predicts with a second executor on the same arrays, which stock's fusion pass has seen."""

    modes = ("train", "predict", "dry run")

    def __init__(self, symbol, inputs, grad_req):
        self.trainer = symbol.simple_bind(mx.cpu(), grad_req, **inputs)
        arguments, states = self.trainer.arg_dict, self.trainer.aux_dict
        self.predictor = symbol.bind(mx.cpu(), arguments, None, "null", states)
        self.arrays, self.gradients = arguments | states, self.trainer.grad_dict

    def run(self, mode, heads):
        records, trains = MODES[mode]
        outputs = (self.trainer if trains else self.predictor).forward(is_train=trains)
        if records:
            self.trainer.backward(heads)
        return outputs


class Module:
    modes = Bind.modes

    def __init__(self, symbol, inputs, grad_req):
        self.module = mx.mod.Module(symbol, list(inputs), label_names=None)
        self.module.bind(list(inputs.items()), grad_req=grad_req)
        self.module.init_params(mx.init.Mixed([".*"], [lambda name, array: None]))
        (executor,) = self.module._exec_group.execs
        self.inputs = {name: mx.nd.zeros(shape) for name, shape in inputs.items()}
        self.arrays = executor.arg_dict | executor.aux_dict | self.inputs
        self.gradients = executor.grad_dict

    def run(self, mode, heads):
        records, trains = MODES[mode]
        self.module.forward(mx.io.DataBatch(list(self.inputs.values())), is_train=trains)
        if records:
            self.module.backward(heads)
        return self.module.get_outputs()


def _orders(before, after):
    """The transposes that take tensors from the layouts of one report to those of another."""
    pairs = zip(before.values(), after.values(), strict=True)
    return [old and new and tuple(map(old.index, new)) for old, new in pairs]


def _moved(x, order):
    return x.transpose(order) if order else x


#: Of the outputs and of the gradients. bfloat16 changes which value is a maximum, and so moves
#: whole gradients; that limit only catches what is not a gradient at all.
TOLERANCES = {"float32": (1e-4, 1e-4), "bfloat16": (0.1, 1.5)}


class Trial:
    """Of the converted model, or else of the original under `accelerate()`."""

    def __init__(self, seed, accelerated, dtype="float32"):
        self.tolerance, self.gradient_tolerance = TOLERANCES[dtype]
        self.model, self.history = model, _ = draw_model(seed)
        choices = ["channels_last"] * 3 + ["unchanged"]
        self.accelerated = accelerated
        self.ends = {f"{end}_layout": model.draw.choice(choices) for end in ("input", "output")}
        variables = [mx.sym.var(name, shape=model.shapes[name]) for name in model.inputs]
        self.original = mx.sym.Group(Net(model)(*variables))
        self.symbol = self.converted(self.original)
        assert self.symbol.list_inputs() == self.original.list_inputs()
        before, after = map(mxpool.layout_report, (self.original, self.symbol))
        self.orders = dict(zip(before.inputs, _orders(before.inputs, after.inputs), strict=True))
        self.output_orders = _orders(before.outputs, after.outputs)
        self.inputs = {
            name: _moved(np.empty(model.shapes[name]), self.orders[name]).shape
            for name in model.inputs
        }

    def converted(self, model):
        return model if self.accelerated else mxpool.to_channels_last(model, **self.ends)

    def block(self, **flags):
        block = self.converted(Net(self.model))
        if flags:
            block.hybridize(**flags)
        return Gluon(block, self.inputs, self.model.grad_req)

    def symbol_block(self):
        saved = mx.sym.load_json(self.symbol.tojson())
        variables = [saved.get_internals()[name] for name in self.inputs]
        block = mx.gluon.SymbolBlock(saved, variables, Net(self.model).collect_params())
        return Gluon(block, self.inputs, self.model.grad_req)

    def follow(self, route):
        for name, value in self.model.statistics.items():
            write(value, route.arrays[name])
        for number, step in enumerate(self.history):
            if step.mode in route.modes:  # no other changes the statistics
                try:
                    self._check(route, step)
                except AssertionError as error:
                    raise AssertionError(f"in pass {number}, {step.mode}: {error}") from None

    def _check(self, route, step):
        for name, value in step.values.items():
            write(_moved(value, self.orders.get(name)), route.arrays[name])
        expected = {}
        for name, gradient in step.gradients.items():
            adds = self.model.grad_req[name] == "add"
            held = route.gradients[name].asnumpy() if adds else 0
            expected[name] = _moved(gradient, self.orders.get(name)) + held
        heads = list(map(mx.nd.array, map(_moved, step.heads, self.output_orders)))
        outputs = route.run(step.mode, heads)
        wanted = map(_moved, step.outputs, self.output_orders)
        for name, output, value in zip(self.model.outputs, outputs, wanted, strict=True):
            assert_near(output, value, self.tolerance, floor=1, name=name)
        # A gradient that cancels to zero, as a bias's does before BatchNorm, is all rounding.
        floor = max([1, *(np.abs(each).max() / 4 for each in step.gradients.values())])
        for name, gradient in expected.items():
            assert_near(
                route.gradients[name],
                gradient,
                self.gradient_tolerance,
                floor=floor,
                name=f"gradient of {name}",
            )
        for name, value in step.statistics.items():
            assert_near(route.arrays[name], value, self.tolerance, floor=1, name=name)


ROUTES = {
    "hybridized": lambda trial: trial.block(active=True),
    "static": lambda trial: trial.block(static_alloc=True, static_shape=True),
    "SymbolBlock": Trial.symbol_block,
    "bind": lambda trial: Bind(trial.symbol, trial.inputs, trial.model.grad_req),
    "Module": lambda trial: Module(trial.symbol, trial.inputs, trial.model.grad_req),
    "block": Trial.block,  # last, because it runs stock's layers, which may fail
}


#: Whether the graphs are accelerated, and not converted; and what they compute in.
WAYS = {
    "convert": (False, "float32"),
    "accelerate": (True, "float32"),
    "bfloat16": (True, "bfloat16"),
}


class Progress(ctypes.Structure):
    """Shared with a worker, since after an error in oneDNN a process crashes or is of no use."""

    _fields_ = (("seed", ctypes.c_int), ("route", ctypes.c_char * 16), ("wrong", ctypes.c_int))


def _check(progress, accelerated, dtype):
    trial = Trial(progress.seed, accelerated, dtype)
    for name, route in ROUTES.items():
        if accelerated and name == "block":  # which is all stock's
            continue
        progress.route = name.encode()
        try:
            trial.follow(route(trial))
        except AssertionError as error:
            progress.wrong += 1
            print(f"seed {progress.seed}, {name}, {trial.ends}\n{trial.model}\n{error}", flush=True)
            return


def _work(progress, stop, way):
    accelerated, dtype = WAYS[way]
    mxpool.accelerate(accelerated, dtype=dtype)
    precision._LEAST_CHANNELS = precision._POSITIONS_PER_CHANNEL = 0
    estimates.pays = lambda _: True  # or these small graphs would be left to stock
    warnings.filterwarnings("ignore", "no layer takes|Cannot decide type")
    while progress.seed < stop:
        progress.route = b"conversion"
        _check(progress, accelerated, dtype)
        progress.seed += 1


def _stock_fails(seed):
    """Whether the original fails in float32 without mxpool, by an error or by a signal.

    Where deconvolutions share a weight it does so only now and then.
    """
    runs = f"import random_graphs\nfor _ in range(30): random_graphs.run_in_float32({seed})"
    process = start("-c", runs)
    return "MXNetError" in process.communicate()[1] or process.returncode < 0


def main(first, stop, way="convert"):
    context = multiprocessing.get_context("spawn")
    progress, excused = context.RawValue(Progress, first), []
    while progress.seed < stop:
        worker = context.Process(target=_work, args=(progress, stop, way))
        worker.start()
        worker.join()
        if progress.seed < stop:
            if progress.route == b"block" and _stock_fails(progress.seed):
                excused.append(progress.seed)
            else:
                progress.wrong += 1
                model, route = draw_model(progress.seed)[0], progress.route.decode()
                print(f"seed {progress.seed}, {route}: exit {worker.exitcode}\n{model}", flush=True)
            progress.seed += 1
    print(f"Stock cannot run these originals, so they ran only as graphs: {excused}")
    print(f"{stop - first - progress.wrong} of {stop - first} graphs agree")
    return bool(progress.wrong)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
