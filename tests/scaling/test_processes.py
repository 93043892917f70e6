"""Two real processes on loopback, each with its own rows, get the fits that one process gets."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import process_worker as worker
import pytest
from helpers import close

import expfam_jax as ef


def run_two(script, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": address}
    logs = [folder / f"log-{rank}" for rank in range(2)]
    processes = []
    try:
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                command = [sys.executable, script, address, "2", str(rank)]
                processes.append(subprocess.Popen(command, cwd=folder, env=environment, stderr=log))
        for process, path in zip(processes, logs, strict=True):
            assert process.wait() == 0, path.read_text()
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_glm_crf_gradient_and_errors(tmp_path):
    run_two(worker.__file__, tmp_path)
    expected = worker.results(dict)
    for rank in range(2):
        with np.load(tmp_path / f"result-{rank}.npz") as found:
            assert re.match(r"y\[\d+\] is -1", str(found["error"]))
            for name in expected.keys() - {"error"}:
                close(found[name], expected[name], 1e-10, 1e-10)


@pytest.mark.slow
def test_the_script_in_the_manual(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "scaling.md").read_text(encoding="utf-8")
    script = tmp_path / "worker.py"
    script.write_text(re.search(r'title="worker.py"\n(.*?)```', page, re.DOTALL)[1], encoding="utf-8")
    data = worker.rows()
    for rank, part in enumerate(worker.parts(len(data["y"]))):
        np.savez(tmp_path / f"part-{rank}.npz", X=data["X"][part], y=data["y"][part])
    run_two(script, tmp_path)
    close(ef.load(tmp_path / "model.fit").se, ef.glm.fit(worker.POISSON, **data).se, 1e-10)
