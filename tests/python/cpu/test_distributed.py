import socket

import mxnet as mx
from models import assert_near
from processes import ROOT, finish, start

EXAMPLE = ROOT / "examples/train_distributed.py"


def test_two_workers_reach_the_weights_of_one_process(tmp_path):
    alone = finish(start(EXAMPLE, tmp_path / "alone.params"))
    assert float(alone.split()[-1]) > 0.85
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    cluster = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": port,
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_NUM_SERVER": 1,
        "DMLC_NUM_WORKER": 2,
        "OMP_NUM_THREADS": 1,
    }
    processes = [
        start(EXAMPLE, tmp_path / "together.params", DMLC_ROLE=role, **cluster)
        for role in ("worker", "worker", "server", "scheduler")
    ]
    try:
        output = "".join(finish(process, timeout=300) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert "worker 0 of 2" in output and "worker 1 of 2" in output
    one, two = (mx.nd.load(str(tmp_path / f"{name}.params")) for name in ("alone", "together"))
    assert one.keys() == two.keys()
    for name in one:
        assert_near(two[name], one[name])
