"""The checks. Each fails by an assertion, and notes its figures as it goes, so that a failure keeps them."""

import contextlib
import http.client
import json
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gpu_check.models import ROWS, Skipped, calls_a_second
from sagemaker_mm.manager.resources.gpus import read_gpu_memory
from tests.support.server import Server, answer_of, error_of

MIB = 2**20
MODELS = 4
BODY = json.dumps({"instances": ROWS.tolist()}).encode()
CPU_BUDGET_MIB, CPU_BALLAST_MIB = 2000, 1000  # in a rehearsal, the memory budget stands in for the card
BALLAST = """
import torch

def model_fn(folder):
    return torch.ones({size}, dtype=torch.uint8, device="{device}")

def transform_fn(model, body, content_type, accept):
    return str(int(model[-1])), "application/json"
"""


class Steps:
    def __init__(self, work, gpu):
        """Without a GPU's id, it is a rehearsal."""
        self.figures = {}
        self.logs = []
        self._work, self._gpu, self._device = work, gpu, "gpu" if gpu else "cpu"
        self._built = {}

    def direct(self, framework):
        self.figures["calls a second"] = round(self._model(framework)["calls_a_second"])

    def serving(self, framework, isolation):
        expected, figures = self._model(framework)["expected"], self.figures
        with self._server("--isolation", isolation) as server:
            names, load_s, used = [f"m{n}" for n in range(MODELS)], [], [self._used_mib(server)]
            ram = []
            for name in names:
                began = time.monotonic()
                answer_of(server.load(name, self._work / framework))
                answer = answer_of(server.invoke(name, BODY))["predictions"]
                load_s.append(time.monotonic() - began)
                used.append(self._used_mib(server))
                ram.append(_settled(server.memory_mib))
                _require_close(answer, expected)
                (instance,) = server.instances(name)
                assert (instance["device"], instance["gpu"]) == (self._device, self._gpu), f"Misplaced: {instance}"
            figures["processes"] = len(set(map(server.pid, names)))
            figures["ms to the first model's answer"] = round(1000 * load_s[0])
            figures["ms to a further one's"] = round(1000 * statistics.median(load_s[1:]))
            figures[f"{self._device} MiB for the first"] = round(used[1] - used[0])
            figures[f"{self._device} MiB for a further one"] = round((used[-1] - used[1]) / (MODELS - 1))
            figures["MiB of RAM for a further one"] = round((ram[-1] - ram[0]) / (MODELS - 1))
            figures["calls a second, one caller"] = round(_throughput(server, names[:1]))
            figures[f"calls a second, {MODELS} callers and models"] = round(_throughput(server, names))
            assert used[-1] > used[0], "The models took none of the device's memory."
            assert (figures["processes"] < MODELS) == (isolation == "shared"), f"The isolation is not {isolation}."
            for name in names:
                answer_of(server.unload(name))
            self._require_memory_back(server, used[0] if self._gpu else used[1])  # on a CPU, the launcher stays

    def on_the_cpu_instead(self, framework):
        """For a model that was saved from the GPU."""
        expected = self._model(framework)["expected"]
        with self._server("--gpus", "none") as server:
            answer_of(server.load("m", self._work / framework))
            _require_close(answer_of(server.invoke("m", BODY))["predictions"], expected)

    def sticky_error(self, isolation):
        """On a GPU, an index out of range is a device-side assert, after which the process can do nothing there."""
        self._model("torchscript")
        with self._server("--isolation", isolation) as server:
            names = ("victim", "neighbour")
            for name in names:
                answer_of(server.load(name, self._work / "lookup"))
            for _ in range(2):
                pid, failed = server.pid("victim"), server.invoke("victim", {"instances": [999]})
                assert failed.status_code in (400, 500), f"{failed.status_code}: {failed.text}"
                began = time.monotonic()
                for name in names:
                    assert answer_of(server.invoke(name, {"instances": [7]})) == {"predictions": [[7.0]]}
                self.figures["ms until both answer again"] = round(1000 * (time.monotonic() - began))
                assert (server.pid("victim") != pid) == bool(self._gpu), "Only a broken context calls for a restart."

    def call_out_of_memory(self):
        self._model("torchscript")
        with self._server() as server:
            answer_of(server.load("m", self._work / "greedy"))
            error_of(server.invoke("m", {"instances": [2**46]}), 507)
            assert answer_of(server.invoke("m", {"instances": [3]})) == {"predictions": [1.0]}

    def load_out_of_memory(self):
        store = self._ballast()
        with self._server(*self._room_for_one()) as server:
            answer_of(server.load("a", store / "a"))
            self.figures["error"] = error_of(server.load("b", store / "b"), 507)[:200]
            assert answer_of(server.invoke("a", b"")) == 1
            answer_of(server.unload("a"))
            answer_of(server.load("b", store / "b"))

    def eviction(self):
        with self._server(*self._room_for_one(), mode=("--store", self._ballast())) as server:
            for name in "aba":
                assert answer_of(server.invoke(name, b"")) == 1
                assert server.names() == [name]

    def brought(self, group):
        """One that fails does not cost the others their turn."""
        (root := self._work / group).mkdir()
        cases, failures = _lines_from("brought", group, root, self._device), []
        if reason := cases[0].get("skipped"):
            raise Skipped(reason)
        with self._server() as server:
            for case in cases:
                try:
                    self._serve_twice(server, root, **case)
                except Exception as error:
                    failures.append(f"{case['name']}: {repr(error)[:600]}")
            assert "started CUDA" not in server.log, "A launcher could not be used."
        assert not failures, "\n".join(failures)

    def _serve_twice(self, server, root, name, request, answer):
        with server.loaded("first", root / name):
            for _ in range(4):  # TorchScript compiles kernels for the third call
                _require_close(answer_of(server.invoke("first", request)), answer)
            before, began = _settled(server.memory_mib), time.monotonic()
            with server.loaded("second", root / name):
                _require_close(answer_of(server.invoke("second", request)), answer)
                took_ms, more_mib = 1000 * (time.monotonic() - began), _settled(server.memory_mib) - before
                self.figures[name] = f"a further one takes {took_ms:.0f} ms to answer, and {more_mib:.0f} MiB of RAM"
                assert (device := server.instances("second")[0]["device"]) == self._device, f"It runs on the {device}."

    def _model(self, framework):
        if framework not in self._built:
            self._built[framework] = {"skipped": f"the {framework} model could not be built"}
            (self._work / framework).mkdir()
            self._built[framework] = _lines_from("models", framework, self._work / framework, self._device)[-1]
        if reason := self._built[framework].get("skipped"):
            raise Skipped(reason)
        return self._built[framework]

    def _ballast(self):
        """Two models, each of which takes more than half of the room, though their files are tiny."""
        self._model("torchscript")
        size = int(0.6 * read_gpu_memory(self._gpu).free) if self._gpu else CPU_BALLAST_MIB * MIB
        shutil.rmtree(store := self._work / "ballast", ignore_errors=True)
        for extra, name in enumerate("ab"):
            (store / name / "code").mkdir(parents=True)
            script = BALLAST.format(size=size + extra, device="cuda" if self._gpu else "cpu")
            (store / name / "code/inference.py").write_text(script)
        return store

    def _room_for_one(self):
        return () if self._gpu else ("--memory-limit-mb", CPU_BUDGET_MIB)

    @contextlib.contextmanager
    def _server(self, *flags, mode=None):
        mode = mode or ("--multi-model", "--model-roots", self._work)
        env = {"SAGEMAKER_MM_GPUS": self._gpu or "none", "SAGEMAKER_MM_SHARE_WEIGHTS": "false"}
        server = Server(*mode, *flags, env=env)
        server.show_log = False
        with server:
            try:
                yield server
            finally:
                self.logs.append(server.log)

    def _used_mib(self, server):
        if not self._gpu:
            return _settled(lambda: server.memory_mib("Pss_Anon"))  # its share of libraries depends on what else runs
        memory = read_gpu_memory(self._gpu)
        return (memory.total - memory.free) / MIB

    def _require_memory_back(self, server, before_mib):
        give_up = time.monotonic() + 10
        while (kept := self._used_mib(server) - before_mib) > 16 and time.monotonic() < give_up:
            time.sleep(0.1)
        self.figures["MiB kept after unloading"] = round(max(0, kept))
        assert kept <= 16, "Unloading did not give the memory back."


def _settled(read_mib):
    """A reading is wrong while a spare is being forked."""
    last = read_mib()
    while True:
        time.sleep(0.3)
        earlier, last = last, read_mib()
        if abs(last - earlier) < 1:
            return last


def _require_close(answer, expected):
    """The answer may have further keys."""
    if isinstance(expected, dict):
        assert set(answer) >= expected.keys(), f"{answer} is not like {expected}"
        _require_close([answer[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list):
        assert len(answer) == len(expected), f"{answer} is not like {expected}"
        for pair in zip(answer, expected, strict=True):
            _require_close(*pair)
    elif isinstance(expected, float):
        assert abs(answer - expected) < 5e-3, f"{answer} is not {expected}"  # a GPU may multiply with ten bits
    else:
        assert answer == expected, f"{answer!r} is not {expected!r}"


def _lines_from(module, *arguments):
    command = [sys.executable, "-P", "-m", f"benchmarks.gpu_check.{module}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def _throughput(server, names):
    def keep_calling(name):
        def call():
            connection.request("POST", f"/models/{name}/invoke", BODY, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            text = reply.read()
            assert reply.status == 200, text

        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=10)) as connection:
            return calls_a_second(call)

    with ThreadPoolExecutor(len(names)) as callers:
        return sum(callers.map(keep_calling, names))
