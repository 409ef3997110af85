"""The manager's real parts around a clock that never waits and processes that do not exist."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import selectors
import signal
from collections import defaultdict
from pathlib import Path
from unittest import mock

from sagemaker_mm.errors import NoRoom, PortTaken, ServingError, needs_a_package
from sagemaker_mm.manager import assembly
from sagemaker_mm.manager.memory import bookings
from sagemaker_mm.manager.models.reading_rules import make_rules
from sagemaker_mm.manager.processes.host import Host
from sagemaker_mm.manager.processes.reaper import Child
from sagemaker_mm.manager.resources import leases
from sagemaker_mm.manager.resources.gpus import GpuMemory, GpuPool
from sagemaker_mm.manager.store.keeper import StoreKeeper
from sagemaker_mm.settings import read_settings
from sagemaker_mm.system import scheduling
from sagemaker_mm.system.scratch import Scratch
from sagemaker_mm.wire.activity import MAIN_LANE
from sagemaker_mm.wire.messages import Drain, Serving
from tests.support.files import write

MIB = 2**20
MOMENT_S = 0.001  # what a thread's work or a process's death takes
PATIENCE_S = 30


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer, and runs threads' work itself, so that every run is the same."""

    def __init__(self):
        self.now = 1000.0
        self.thread_s = MOMENT_S
        selector = selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def time(self):
        return self.now

    def run_in_executor(self, executor, work, *arguments):
        async def later():
            await asyncio.sleep(self.thread_s)
            return work(*arguments)

        return self.create_task(later())

    def _jump(self, timeout):
        self.now += timeout
        return []


@dataclasses.dataclass
class Conduct:
    """How a model's processes behave."""

    mib: int = 10
    load_s: float = 0.01
    gpu_mib: int = 0  # its context included
    mishaps: list[str | None] = dataclasses.field(default_factory=list)  # of its next loads: see `receive`


class FakeProcess(Child):
    """Also stands in for its own control socket and output."""

    def __init__(self, pid, name, conduct, activity):
        super().__init__(pid)
        self.name, self.mib, self.gpu_mib, self.signals = name, 0, 0, []
        self.started = asyncio.get_running_loop().time()
        self._conduct, self._activity, self._is_draining = conduct, activity, False

    def begin_call(self):
        self._activity.working(MAIN_LANE)

    def end_call(self):
        self._activity.resting(MAIN_LANE)
        if self._is_draining:
            self.die("exited with code 0")

    async def grow(self, mib_per_s, most_mib=math.inf):
        while not self.exited.done() and self.mib < most_mib:
            await asyncio.sleep(1 / mib_per_s)
            self.mib += not self.is_frozen

    def die(self, how="was killed by SIGSEGV"):
        if not self.exited.done():
            self.exited.set_result(self.verdict or how)

    def signal(self, number):
        if self.exited.done():
            return
        self.signals.append(number)
        self.is_frozen = {signal.SIGSTOP: True, signal.SIGCONT: False}.get(number, self.is_frozen)
        if number == signal.SIGKILL:
            self.exited.get_loop().call_later(MOMENT_S, self.die, "was killed by SIGKILL")

    async def _group_gone(self):
        await asyncio.wait([self.exited])

    def send_descriptors(self, fds):
        for fd in fds:
            os.fstat(fd)  # each must still be open

    async def send(self, message):
        self._is_draining = isinstance(message, Drain)
        if self._is_draining and not self._activity.is_busy:
            self.die("exited with code 0")

    async def receive(self):
        mishap = self._conduct.mishaps.pop(0) if self._conduct.mishaps else None
        self.mib = self._conduct.mib
        await asyncio.wait([self.exited], timeout=self._conduct.load_s)
        if mishap == "error":
            raise ServingError(f"Model {self.name} is corrupt.")
        if mishap == "package":
            raise needs_a_package("It needs a package.")
        if mishap == "port":
            raise PortTaken("Its port was taken.")
        if mishap == "death":
            self.die()
        return None if self.exited.done() else Serving("cpu", [], [])

    def last_words(self):
        return ""


class FakeHosts:
    def __init__(self, world, children, ledger, settings, board_fd, scratch):
        self._world, self._ledger, self._board_fd = world, ledger, board_fd

    def keeping_launcher(self, spec, booking):
        return contextlib.nullcontext()

    async def retire_an_idle_launcher(self, idle_s):
        return False

    async def load(self, stack, assignment, gpu, ports, booking):
        pid, name = next(self._world.pids), assignment.name
        process = self._world.processes[pid] = FakeProcess(pid, name, self._world.conduct[name], booking.activity)
        stack.push_async_callback(process.end)
        self._ledger.attach(booking, pid)
        if gpu is not None:
            if (wanted := self._world.conduct[name].gpu_mib) * MIB > self._world.gpu_memory(gpu).free:
                raise NoRoom("CUDA out of memory")
            process.gpu_mib = wanted
        host = Host(process, process, process)
        return host, await host.load(stack, assignment, self._board_fd, ports)

    async def close(self):
        os.close(self._board_fd)


class World:
    """A server with a budget of 1000 MiB, whose models lie in `folder`. `close` checks that nothing has leaked."""

    def __init__(self, folder, **flags):
        self.folder, self.conduct, self.processes = folder, defaultdict(Conduct), {}
        self.pids = itertools.count(2**23)  # above any real one
        self.withdrawn, self.faults = [], []
        self.loop = VirtualLoop()
        self.loop.set_exception_handler(lambda loop, context: self.faults.append(context))
        self._fakes, self._server = contextlib.ExitStack(), contextlib.AsyncExitStack()
        self._fakes.callback(self.loop.close)
        self._fakes.enter_context(mock.patch("time.monotonic", self.loop.time))
        self._fakes.enter_context(mock.patch.object(assembly, "Hosts", functools.partial(FakeHosts, self)))
        self._fakes.enter_context(
            mock.patch.object(bookings, "anonymous_and_mapped_bytes", lambda pids: (self._size(pids), 0))
        )
        self._fakes.enter_context(mock.patch.object(bookings, "_read_exactly", self._reading))
        self._fakes.enter_context(mock.patch.object(bookings, "_signal_all", self._signal_all))
        self._fakes.enter_context(mock.patch.object(scheduling, "runnable_on_the_machine", return_value=0))
        self._fakes.enter_context(mock.patch.object(leases, "GpuPool", lambda ids: GpuPool(ids, self.gpu_memory)))
        self._scratch = self._fakes.enter_context(contextlib.closing(Scratch()))
        flags = {"multi_model": True, "model_roots": folder, "gpus": "none", "memory_limit_mb": 1000} | flags
        settings = read_settings({}, {name: str(value) for name, value in flags.items()} | {"base_dir": str(folder)})
        rules = make_rules(settings, self._scratch.new_path("code"))
        assembled = assembly.assemble(settings, rules, self._scratch, None, self.withdrawn.append)
        self.parts = self.run(self._server.enter_async_context(assembled))
        self.table, self.ledger = self.parts.table, self.parts.ledger
        self.keeper = rules.store and StoreKeeper(rules.store, self.table, self.parts.residents, settings)
        self._not_ours = _sockets_and_pipes()
        self._when_empty = self._holdings()

    def model(self, name, toml="", **conduct):
        """Writes its files, and returns its url."""
        self.conduct[name] = Conduct(**conduct)
        return str(write(self.folder / name, {"model.onnx": "", "sagemaker-mm.toml": toml}))

    def load(self, name, toml="", **conduct):
        return self.run(self.table.load(name, self.model(name, toml, **conduct)))

    def begin(self, work):
        return self.loop.create_task(work)

    def run(self, work, patience_s=PATIENCE_S):
        return self.loop.run_until_complete(asyncio.wait_for(work, patience_s))

    def wait(self, seconds):
        self.run(asyncio.sleep(seconds), None)

    def started(self, name):
        return [each for each in self.processes.values() if each.name == name]

    def alive(self, name=None):
        return [each for each in self.processes.values() if name in (None, each.name) and not each.exited.done()]

    def gpu_memory(self, gpu):
        """Of a card of 4000 MiB, as NVML would report it."""
        return GpuMemory((4000 - sum(each.gpu_mib for each in self.alive())) * MIB, 4000 * MIB)

    def names(self):
        return [model.name for model in self.table.page("", 100)]

    def assert_holds_nothing(self):
        assert self._holdings() == self._when_empty
        assert self.ledger.used == 0

    def close(self):
        with self._fakes:
            self.run(self.table.close(0))
            self.wait(0.5)
            self.assert_holds_nothing()
            self.run(self._server.aclose())
            self.wait(61)
            assert self.parts.directory._by_address == {}
            assert asyncio.all_tasks(self.loop) == set()
            assert self.faults == []

    def _holdings(self):
        resources = self.parts.resources
        return {
            "models": list(self.table),
            "processes": self.alive(),
            "bookings": len(self.ledger.bookings),
            "port pairs": resources.ports.free_pairs,
            "GPUs": [holders.total() for holders in resources.gpus._holders.values()],
            "slots": resources.board._size - len(resources.board._free),
            "descriptor shares": resources._holders,
            "files": list(self._scratch.path.iterdir()),
            "sockets and pipes": _sockets_and_pipes() - self._not_ours,
        }

    def _signal_all(self, pids, number):
        for pid in pids:
            self.processes[pid].signal(number)

    def _size(self, pids):
        return MIB * sum(each.mib for each in self.alive() if each.pid in pids)

    def _reading(self, pids):
        return bookings.Reading(*[self._size(pids)] * 3, mapped=0)


def _sockets_and_pipes():
    targets = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return {each for each in targets if "socket:" in each or "pipe:" in each}
