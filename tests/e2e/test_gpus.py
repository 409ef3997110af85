"""Placement on declared GPUs that do not exist, and every runtime on a real one where there is one."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests

from sagemaker_mm.manager.resources.gpus import discover_gpus
from tests.support.files import OBEDIENT, obedient_model, script_model, write
from tests.support.server import Server, answer_of, error_of, wait_until
from tests.zoo import FORMATS, ROWS, linear

REAL_GPUS = discover_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))


def test_new_models_go_to_the_least_loaded_gpu_and_see_only_it(multi_model, zoo, configured):
    model = zoo / "onnx/linear"
    with multi_model("--gpus", "98,99") as server:

        def place(name, url=model):
            answer_of(server.load(name, url))
            seen = psutil.Process(server.pid(name)).environ()["CUDA_VISIBLE_DEVICES"]
            assert (seen or None) == server.instances(name)[0]["gpu"]
            return seen

        assert [place("a"), place("b"), place("c"), place("d")] == ["98", "99", "98", "99"]
        answer_of(server.unload("b"))
        assert place("on the cpu", configured(model, 'device = "cpu"')) == ""
        assert place("e") == "99"


@pytest.mark.parametrize("kind", ["onnx", "torchscript", "savedmodel"])
def test_a_fall_back_to_the_cpu_is_never_silent(multi_model, zoo, configured, kind):
    with multi_model("--gpus", "99") as server:
        answer_of(server.load("m", zoo / kind / "linear"))
        assert server.instances("m")[0]["device"] == "cpu"
        assert "[m] Running on the CPU although a GPU was leased" in server.log
        assert answer_of(server.invoke("m", ROWS)) == {"predictions": linear(ROWS)}
        assert "cannot use its GPU" in error_of(
            server.load("n", configured(zoo / kind / "linear", 'device = "gpu"')), 500
        )


@pytest.fixture(scope="module")
def failed_assert(tmp_path_factory):
    return tmp_path_factory.mktemp("driver") / "failed assert"


@pytest.fixture(scope="module")
def simulated(roots, failed_assert):
    """A server whose hosts find a stand-in for CUDA's driver."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    source = Path(__file__).parents[1] / "support/cuda_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", failed_assert.parent / "libcuda.so.1", source], check=True)
    write(failed_assert.parent, {"cv2.py": "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"})
    env = dict.fromkeys(["LD_LIBRARY_PATH", "PYTHONPATH"], failed_assert.parent) | {"FAILED_ASSERT": failed_assert}
    with Server("--multi-model", "--model-roots", roots, "--gpus", "99", "--workers", 1, env=env) as server:
        yield server


@pytest.mark.parametrize(("package", "is_forked"), [("yaml", True), ("cv2", False)])
def test_a_host_is_forked_unless_an_import_starts_cuda(simulated, tmp_path, package, is_forked):
    model = script_model(
        tmp_path / "m", f"{OBEDIENT}\n    import ctypes, {package}; cuda = ctypes.CDLL('libcuda.so.1')"
    )
    for _ in range(2):
        with simulated.loaded("m", model):
            assert ("sagemaker_mm.worker.launcher" in psutil.Process(simulated.pid("m")).cmdline()) == is_forked
            facts = "[cuda.cuInit(0), os.getenv('CUDA_VISIBLE_DEVICES'), os.getenv('PYTORCH_NVML_BASED_CUDA_CHECK')]"
            assert simulated.invoke("m", facts).text == "[0, '99', None]"
    assert simulated.log.count(f"started CUDA in the python ({package}, GPU 99) launcher") == (not is_forked)


def test_a_sticky_cuda_error_costs_only_the_call_that_caused_it(simulated, tmp_path):
    model = obedient_model(tmp_path / "m", "import ctypes; cuda = ctypes.CDLL('libcuda.so.1')")
    culprit = "open(os.environ['FAILED_ASSERT'], 'w').close()\ncuda.last_error() / 0"
    with simulated.loaded("m", model):
        pid = simulated.pid("m")
        error_of(simulated.invoke("m", "1 / 0"), 500)
        assert (simulated.invoke("m", "cuda.references_held()").text, simulated.pid("m")) == ("1", pid)
        with simulated.paused("m"):
            calls = [
                simulated.begin("POST", "/models/m/invoke", each) for each in (culprit, *["cuda.last_error()"] * 2)
            ]
        assert "ZeroDivisionError" in error_of(calls[0].finish(), 500)
        assert [each.finish().text for each in calls[1:]] == ["0", "0"]
        assert simulated.pid("m") != pid
        assert "after a CUDA error" in answer_of(simulated.describe("m"))["lastError"]


@pytest.mark.parametrize(
    ("isolation", "on_the_port_pair"), [("shared", False), ("shared", True), ("process", True)], ids=str
)
def test_a_broken_context_is_replaced_wherever_the_call_came_in(
    simulated, failed_assert, zoo, configured, isolation, on_the_port_pair
):
    model, body = configured(zoo / "onnx/linear", f'isolation = "{isolation}"'), {"instances": ROWS}
    with simulated.loaded("m", model), simulated.loaded("neighbour", model):
        pid = simulated.pid("m")
        assert (simulated.pid("neighbour") == pid) == (isolation == "shared")
        failed_assert.touch()
        if on_the_port_pair:
            with contextlib.suppress(requests.ConnectionError):  # on a busy machine, the exit may overtake the answer
                requests.post(simulated.rest_url("m", ":predict"), json=body, proxies={"http": ""})
        else:
            answer_of(simulated.invoke("m", body))
        wait_until(lambda: not psutil.pid_exists(pid))
        for name in ("neighbour", "m"):
            np.testing.assert_allclose(answer_of(simulated.invoke(name, body))["predictions"], linear(ROWS), rtol=1e-5)


def test_a_tabular_model_leases_no_gpu(simulated, tables):
    with simulated.loaded("m", tables / "lightgbm/classifier"):
        assert simulated.instances("m")[0]["gpu"] is None


def test_demanding_a_gpu_from_a_server_without_one(server, zoo, configured):
    assert "has no GPU" in error_of(server.load("m", configured(zoo / "onnx/linear", 'device = "gpu"')), 500)


def test_the_gpu_check_can_be_rehearsed(tmp_path):
    """Its turn on a real GPU is too rare to be spent on finding that the server has changed under it."""
    script, step = Path(__file__).parents[2] / "scripts/gpu-check", "onnx: served, isolation=shared"
    command = [script, "--rehearse", "--only", step, "--json", tmp_path / "report"]
    subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, cwd=tmp_path, check=True)
    steps = json.loads((tmp_path / "report").read_text())["steps"]
    assert {name: each["outcome"] for name, each in steps.items()} == {step: "passed"}


@pytest.mark.gpu
@pytest.mark.skipif(not REAL_GPUS, reason="there is no GPU")
@pytest.mark.parametrize("kind", FORMATS)
def test_on_a_real_gpu(multi_model, zoo, configured, kind):
    """Needs onnxruntime-gpu and tensorflow[and-cuda]."""
    with multi_model(SAGEMAKER_MM_GPUS="") as server:
        for name in ("first", "second"):  # the first must leave memory for the second
            answer_of(server.load(name, configured(zoo / kind / "linear", 'device = "gpu"')))
            (instance,) = server.instances(name)
            assert instance["device"] == "gpu"
            assert instance["gpu"] in REAL_GPUS
            np.testing.assert_allclose(answer_of(server.invoke(name, ROWS))["predictions"], linear(ROWS), rtol=1e-3)
