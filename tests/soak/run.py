"""Plays SageMaker's part against a server that is being shot at."""

import contextlib
import signal
import threading
import time
from collections import Counter

import psutil
import requests

from tests.soak import models
from tests.soak.chores import Chores
from tests.support.server import Server, answer_of, free_port_range

BUDGET_MIB, PORT_PAIRS = 1500, 16
LOADERS, CALLERS = 2, 4
WEIGHTS = {"onnx": 1, "torch": 0.8, "tensorflow": 0.4, "script": 0.2}  # for each model of the kind
VICTIMS = {"model": 14, "front-end worker": 3, "front-end master": 1, "launcher": 2}


class Soak(Chores):
    def __init__(self, server, root, loads, seed, kill_every_s):
        super().__init__(server, BUDGET_MIB, seed)
        self.root, self.loads, self.kill_every_s = root, loads, kill_every_s
        self.loaded = set()
        self.managing = {name: threading.Lock() for name in models.NUMBERS}
        self.unloads = Counter()  # begun, by name

    def manage(self, choices):
        (name,) = choices.choices(list(models.NUMBERS), [WEIGHTS[each.partition("-")[0]] for each in models.NUMBERS])
        if name in self.loaded:
            self.unload(name)
        elif self.load(name) == 507 and (others := sorted(self.loaded)):
            self.unload(choices.choice(others))
        if self.counts["loads"] >= self.loads:
            self.finished.set()

    def load(self, name):
        with self.managing[name]:
            began = time.monotonic()
            while (response := self.send(self.server.load, name, self.root / name)) is None:
                pass
            if response.status_code in (200, 409):
                self.loaded.add(name)
            elif response.status_code != 507 and not (
                self.was_killed("launcher", began) and "launcher" in response.text
            ):
                self.faults["errors"].append((name, response.text))
            self.count(
                {200: "loads", 409: "loads repeated", 507: "loads refused"}.get(response.status_code, "loads lost")
            )
            return response.status_code

    def unload(self, name):
        with self.managing[name]:
            self.loaded.discard(name)
            self.unloads[name] += 1
            while (response := self.send(self.server.unload, name)) is None:
                pass
            if response.status_code not in (200, 404):
                self.faults["errors"].append((name, response.text))
            self.count("unloads" if response.ok else "unloads repeated")

    def call(self, choices):
        name, x = choices.choice(sorted(self.loaded) or ["onnx-0"]), choices.randrange(10_000)
        began, unloads = time.monotonic(), self.unloads[name]
        was_loaded = name in self.loaded
        if (response := self.send(self.server.invoke, name, {"instances": [x]})) is None:
            return
        if response.ok:
            self.count("calls answered")
            if response.json() != {"predictions": [x + models.NUMBERS[name]]}:
                self.faults["wrong answers"].append((name, x, response.text))
        elif response.status_code == 404 and not (was_loaded and unloads == self.unloads[name]):
            self.count("calls to unloaded models")
        elif response.status_code == 500 and "killed by SIG" in response.text and self.was_killed(name, began):
            self.count("calls lost to kills")
        else:
            self.faults["errors"].append((name, response.status_code, response.text))

    def kill(self, choices):
        if self.finished.wait(choices.uniform(0, 2 * self.kill_every_s)):
            return
        (kind,) = choices.choices(list(VICTIMS), VICTIMS.values())
        with contextlib.suppress(psutil.NoSuchProcess, IndexError, KeyError, requests.RequestException):
            what, victim = self.choose_victim(kind, choices)
            self.killed_at[what] = time.monotonic()
            victim.send_signal(choices.choice([signal.SIGKILL, signal.SIGSEGV]) if kind == "model" else signal.SIGKILL)
            self.count(f"kills of a {what if what == 'shared process' else kind}")

    def choose_victim(self, kind, choices):
        if kind == "model":
            name = choices.choice(sorted(self.loaded))
            description = self.server.describe(name).json()
            # The death of a shared process excuses no failed call.
            what = "shared process" if description["isolation"] == "shared" else name
            return what, psutil.Process(description["instances"][0]["pid"])
        if kind == "launcher":
            return kind, choices.choice(list(self.server.launchers().values()))
        master = self.server.running("sagemaker_mm.front_end")[0]
        return "front end", master if kind == "front-end master" else choices.choice(master.children())


def at_rest(server, root):
    """With every launcher running and no model loaded."""
    for name in server.names():
        answer_of(server.unload(name))
    for kind in models.COUNTS:
        with server.loaded(kind, root / f"{kind}-0"):
            answer_of(server.invoke(kind, {"instances": [0]}))
    return {key: found if isinstance(found, int) else len(found) for key, found in server.footprint().items()}


def soak(root, loads, seed, kill_every_s, isolation="process"):
    """Returns the run, with whatever went wrong in its `faults`."""
    models.build(root)
    ports = free_port_range(2 * PORT_PAIRS)
    limits = ("--memory-limit-mb", BUDGET_MIB, "--port-range", f"{ports[0]}-{ports[-1]}")
    with Server("--multi-model", "--model-roots", root, "--workers", 2, "--isolation", isolation, *limits) as server:
        server.show_log = False
        run = Soak(server, root, loads, seed, kill_every_s)
        run.before, run.before_mib = at_rest(server, root), server.memory_mib("Pss_Anon")
        run.run([run.manage] * LOADERS + [run.call] * CALLERS + [run.kill])
        run.look_for_leaks(lambda: at_rest(server, root))
    return run
