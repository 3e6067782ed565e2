"""Several devices and several processes. JAX fixes both at start-up, so these start their own."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from tests.integration import distributed_fit

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def start(*arguments, devices):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode == 0 for process in processes), "\n".join(sum(outputs, ()))
    return [out for out, _ in outputs]


@pytest.mark.slow
def test_the_sharded_cases_pass_on_four_devices():
    files = sorted(HERE.glob("sharded*_cases.py"))
    # Sharding is settled before machine code is generated, which takes most of the time.
    (output,) = finish(start("pytest", "-q", "--tb=short", "--quick-compile", *files, devices=4))
    assert " passed" in output


# scikit-learn 1.10 renames C, but earlier versions know no other name.
@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
@pytest.mark.slow
def test_two_processes_reach_the_single_process_map():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [start(distributed_fit.__name__, address, rank, devices=1) for rank in "01"]
    outputs = finish(*workers)
    x, y = distributed_fit.data()
    want = LogisticRegression(C=0.25, fit_intercept=False, tol=1e-12).fit(x.astype(float), y)
    for output in outputs:
        np.testing.assert_allclose(json.loads(output.splitlines()[-1]), want.coef_[0], rtol=1e-5)
