"""A store under overload and outside faults: bad clients, oversize calls, overwritten entries, and a faulty S3."""

import contextlib
import functools
import http.client
import random
import re
import shutil
import threading
import time
import zlib
from collections import defaultdict

import numpy as np
import requests

from tests.soak.chores import AFTERMATH_S, Chores
from tests.support.faulty_s3 import CUT, FAIL, GET, KINDS, STALL, FaultyS3
from tests.support.files import script_model
from tests.support.server import PATIENCE_S, PendingRequest, Server, free_port_range, wait_until
from tests.zoo.onnx_models import save

MIB = 2**20
BUDGET_MIB, LARGEST_MIB, LOAD_TIMEOUT_S = 600, 32, 15
TABLES, ECHOES = [f"table-{index}" for index in range(8)], ["echo-0", "echo-1", "echo-2"]
PORT_PAIRS = 8  # fewer than the models, so that loads go on
ROWS, VERSIONS = 20_000, 100_000
NOISE = random.Random(1).randbytes(MIB + 1)
SCRIPT = """
    import random, time, zlib
    NOISE = random.Random(1).randbytes(2**20 + 1)

    def model_fn(model_dir):
        return []

    def transform_fn(held, data, content_type, accept):
        while data == b"grow":
            held.append(bytearray(NOISE))
            time.sleep(0.003)
        if len(data) < 10:
            return NOISE * int(data), "application/octet-stream"
        time.sleep(0.2)
        return str(zlib.crc32(data))
"""


class Overload(Chores):
    """Each table is filled with one number, which tells its name and its version."""

    def __init__(self, server, root, s3, operations, seed):
        super().__init__(server, BUDGET_MIB, seed)
        self.root, self.s3, self.operations = root, s3, operations
        self.versions = dict.fromkeys(TABLES, 0)
        self.kept = threading.local()
        self.troubled_until = defaultdict(float)  # by entry, or "S3"

    def chores(self):
        clients = [self.upload, self.upload, self.abandon, self.read_slowly, self.oversize]
        return [self.look_up] * 4 + clients + [self.overwrite] + ([self.upset_s3] if self.s3 else [])

    def stock(self):
        for name in [*ECHOES, "hog"]:
            folder = script_model(self.root / "made" / name, SCRIPT)
            self.put(f"{name}.tar.gz", shutil.make_archive(folder, "gztar", folder))
        for name in TABLES:
            self.publish(name)

    def put(self, key, file):
        """Over what is there, as `cp -p` does."""
        if self.s3:
            with open(file, "rb") as content:
                self.s3.objects[key] = content.read()
        else:
            shutil.copy2(file, self.root / "store" / key)

    def number_of(self, name):
        return VERSIONS * TABLES.index(name) + self.versions[name]

    def publish(self, name):
        graph = "lookup (int64[N] ids) => (float[N, 1] y) { y = Gather(table, ids) }"
        table = {"table": np.full((ROWS, 1), self.number_of(name), np.float32)}
        apart = {} if self.s3 else {"save_as_external_data": True, "location": f"{name}.bin"}
        folder = save(self.root / "made" / name, graph, table, f"{name}.onnx", **apart)
        for file in sorted(folder.iterdir()):
            self.put(file.name, file)
        shutil.rmtree(folder)

    def has_answered(self, what, name, began, response):
        """Counts the outcome. A refusal needs a cause that this run has given it."""
        if response is None:
            return False
        status, cause = response.status_code, "" if response.ok else response.text
        if status == 503 and ("SAGEMAKER_MM_QUEUE_BYTES" in cause or "requests under way" in cause):
            self.count("calls pushed back with 503")
        elif status in (408, 503) and began < self.troubled_until["S3"]:
            self.count("calls refused while S3 was faulty")
        elif status == 500 and re.search("load|changed while it was", cause) and began < self.troubled_until[name]:
            self.count("loads of half-written entries")
        elif response.ok:
            self.count(what)
        else:
            self.faults["false 507s" if status == 507 else "errors"].append((name, status, cause))
        return response.ok

    def call(self, what, name, body, content_type="application/octet-stream"):
        began, response = time.monotonic(), self.send(self.server.invoke, name, body, content_type)
        return response if self.has_answered(what, name, began, response) else None

    def check(self, is_right, *about):
        if not is_right:
            self.faults["wrong answers"].append(about)

    def call_cheaply(self, name, body):
        """On a connection that the thread keeps. With requests, the caller would take most of the machine."""
        if not hasattr(self.kept, "connection") or self.kept.connection.is_answered():  # closed while it was idle
            self.kept.connection = PendingRequest(self.server.port)
        try:
            self.kept.connection.send("POST", f"/models/{name}/invoke", body.encode())
            return self.kept.connection.finish()
        except OSError as error:
            del self.kept.connection
            raise (requests.Timeout if isinstance(error, TimeoutError) else requests.ConnectionError)(error) from None

    def look_up(self, choices):
        (name,) = choices.choices(TABLES, [1, 0.1] + [0.003] * (len(TABLES) - 2))
        began, response = time.monotonic(), self.send(self.call_cheaply, name, f"[0, {ROWS - 1}]")
        if self.has_answered("small calls", name, began, response):
            (first,), (last,) = response.json()["predictions"]
            self.check(VERSIONS * TABLES.index(name) <= first == last <= self.number_of(name), name, first, last)
        if self.counts.total() >= self.operations:
            self.finished.set()

    def upload(self, choices):
        name, body = choices.choice(ECHOES), (NOISE * choices.randrange(1, 30))[choices.randrange(MIB // 2) :]
        if response := self.call("large uploads", name, body):
            self.check(response.text == str(zlib.crc32(body)), name, len(body))
        self.finished.wait(0.5)

    def begin(self, name, body):
        pending = PendingRequest(self.server.port)
        pending.send("POST", f"/models/{name}/invoke", body, {"Content-Type": "application/octet-stream"})
        return pending

    def abandon(self, choices):
        """After sending all of it, or only some."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port, PATIENCE_S)) as client:
            length = {"Content-Length": 30 * len(NOISE)}
            client.request("POST", f"/models/{choices.choice(ECHOES)}/invoke", NOISE * choices.choice([9, 30]), length)
        self.count("abandoned uploads")
        self.finished.wait(0.5)

    def read_slowly(self, choices):
        name, began = choices.choice(ECHOES), time.monotonic()
        readers = [(count, self.begin(name, str(count))) for count in choices.choices(range(1, 30), k=20)]
        self.finished.wait(3)
        for count, reader in readers:
            if choices.random() < 0.5:
                self.count("answers left unread")
            elif self.has_answered("answers read late", name, began, response := reader.finish()):
                self.check(response.content == NOISE * count, name, count)
            reader.hang_up()

    def oversize(self, choices):
        for what, name, body, status in [
            ("bodies over the limit", "echo-0", NOISE * LARGEST_MIB, 413),
            ("answers over the limit", "echo-1", str(LARGEST_MIB), 413),
            ("calls over the budget", "hog", "grow", 507),
        ]:
            began, response = time.monotonic(), self.send(self.server.invoke, name, body, "application/octet-stream")
            if response is not None and response.status_code == status:
                self.count(what)
            else:
                self.check(not self.has_answered(what, name, began, response), what)
        self.finished.wait(choices.uniform(0, 1))

    def overwrite(self, choices):
        name = choices.choice(TABLES)
        self.versions[name] += 1
        with self.trouble(name):
            self.publish(name)
        self.count("entries overwritten")
        self.finished.wait(choices.uniform(0, 1))

    def upset_s3(self, choices):
        kind, fault = choices.choice([*((kind, fault) for kind in KINDS for fault in (STALL, FAIL)), (GET, CUT)])
        with self.trouble("S3"):
            self.s3.behave(**{kind: fault})
            self.finished.wait(choices.choice([0.5, 1, 2, 2, LOAD_TIMEOUT_S + 1]))
            self.s3.behave()
        self.count(f"faults of S3 ({fault})")
        self.finished.wait(choices.uniform(2, 8))

    @contextlib.contextmanager
    def trouble(self, what):
        self.troubled_until[what] = float("inf")
        yield
        self.troubled_until[what] = time.monotonic() + AFTERMATH_S

    def serves_the_latest(self, name):
        response = self.server.invoke(name, [0])
        return response.ok and response.json()["predictions"] == [[self.number_of(name)]]

    def at_rest(self):
        """Once every table has caught up. What is left with no model loaded."""
        for name in TABLES:
            wait_until(functools.partial(self.serves_the_latest, name), f"the latest version of {name}")
        for name in ECHOES:
            wait_until(lambda name=name: self.server.invoke(name, "1").ok)
        for name in self.server.names():
            self.server.unload(name)
        found = self.server.footprint(waits_for_spares=False)
        return {"ports": len(found["ports"]), "files": len(found["files"]), "spilled": self.server.spilled_mib()}


def overload(root, in_s3, operations, seed, isolation="process"):
    """Returns the run, with whatever went wrong in its `faults`."""
    (root / "store").mkdir(parents=True)
    ports = free_port_range(2 * PORT_PAIRS)
    limits = {
        "MEMORY_LIMIT_MB": BUDGET_MIB,
        "LOAD_TIMEOUT_S": LOAD_TIMEOUT_S,
        "STORE_POLL_S": 0.5,
        "ISOLATION": isolation,
    }
    limits |= dict.fromkeys(["MAX_REQUEST_BYTES", "MAX_RESPONSE_BYTES"], LARGEST_MIB * MIB)
    with FaultyS3() if in_s3 else contextlib.nullcontext() as s3:
        env = {f"SAGEMAKER_MM_{name}": value for name, value in limits.items()} | (s3.env if s3 else {})
        store = "s3://store" if s3 else root / "store"
        with Server("--store", store, "--workers", 2, "--port-range", f"{ports[0]}-{ports[-1]}", env=env) as server:
            server.show_log = False
            run = Overload(server, root, s3, operations, seed)
            run.stock()
            run.before, run.before_mib = run.at_rest(), server.memory_mib("Pss_Anon")
            run.run(run.chores())
            run.look_for_leaks(run.at_rest)
    return run
