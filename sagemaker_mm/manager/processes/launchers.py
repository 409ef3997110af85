"""Keeps a fork server for each runtime, environment and set of heavy packages, started on demand."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sagemaker_mm.artifacts.scripts import package_of
from sagemaker_mm.errors import ServingError, explain
from sagemaker_mm.manager.memory.bookings import LauncherBooking
from sagemaker_mm.manager.memory.ledger import Ledger
from sagemaker_mm.manager.processes.control_socket import ChildSocket
from sagemaker_mm.manager.processes.output import Output
from sagemaker_mm.manager.processes.reaper import Children
from sagemaker_mm.specs.model import Lesson, ModelSpec
from sagemaker_mm.system.scratch import Scratch
from sagemaker_mm.system.waiting import in_background
from sagemaker_mm.wire.messages import Fork, Preload, Started

log = logging.getLogger(__name__)

_IDLE_LIFETIME_S = 600
_MOST_LAUNCHERS = 8  # for the CPU, and again for each GPU
_MOST_LESSONS = 16  # each may leave a tokenizer in the launcher
_AMPLE_BYTES = 2**30  # for one launcher of any framework
_LONGEST_WAIT_TO_START_S = 20
_ENVIRONMENT_DEFAULTS = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENBLAS_NUM_THREADS": "1",  # importing NumPy would start a pool, and threads do not survive a fork
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # so would importing pyarrow, as pandas does
    "OMP_NUM_THREADS": "1",  # as in AWS's container; runtimes are told their thread counts directly
    "OMP_WAIT_POLICY": "PASSIVE",  # an idle model must not spin
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1",  # its own never gives memory back, not even for weights that are shared
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # else the first model takes the whole card
}


def model_environment(inherited: Mapping[str, str], gpu: str | None) -> dict[str, str]:
    # Detected devices are numbered in NVML's order. An inherited list is in whatever order its author meant.
    order = {} if "CUDA_VISIBLE_DEVICES" in inherited else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {**_ENVIRONMENT_DEFAULTS, **order, **inherited, "CUDA_VISIBLE_DEVICES": gpu or ""}


class LauncherKey(NamedTuple):
    """What must be equal for two models to be forked by one launcher."""

    framework: str
    in_binary: bool  # its models run in tensorflow_model_server
    gpu: str | None  # libraries note what they see as they are imported
    packages: tuple[str, ...] = ()
    environment: str = ""
    environment_built: int = 0  # one that was trimmed and built again may hold other versions

    def __str__(self) -> str:
        details = [*self.packages, *([f"GPU {self.gpu}"] if self.gpu else ())]
        return f"{self.framework} ({', '.join(details)})" if details else self.framework


class Launcher:
    """A process that has imported a framework, and forks hosts that share its pages."""

    def __init__(
        self, key: LauncherKey, children: Children, ledger: Ledger, variables: Mapping[str, str], samples: Path
    ) -> None:
        self._key = key
        self.users = 0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._failure: ServingError | None = None
        self._retired = self.has_been_ready = False
        self._began = self.last_needed = time.monotonic()
        self._asked_for: set[str] = set()
        self._lessons: set[Lesson] = set()
        self.modules: frozenset[str] = frozenset()
        self.has_started_cuda = False
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, samples, ignore_errors=True)
            self.booking = stack.enter_context(ledger.opened(LauncherBooking()))
            self._socket = stack.enter_context(contextlib.closing(ChildSocket()))
            self._output = stack.enter_context(contextlib.closing(Output(f"{key} launcher")))
            with self._socket.theirs as theirs, self._output.writer as writer:
                arguments = [key.environment, "binary" * key.in_binary, str(samples), key.framework, str(os.getpid())]
                self._child = children.spawn_module(
                    "sagemaker_mm.worker.launcher", arguments, variables, theirs, writer.fileno()
                )
            ledger.attach(self.booking, self._child.pid)
            self._busy = in_background(self._hear_ready())
            self.finished = in_background(self._live(stack.pop_all()))

    @property
    def usable(self) -> bool:
        return not (self._retired or self._child.exited.done())

    @property
    def is_frozen(self) -> bool:
        """By somebody else than the budget's brake."""
        return self._child.is_frozen and not self.booking.is_braked

    @property
    def is_ready(self) -> bool:
        return self._busy.done()

    def preload(self, modules: Sequence[str]) -> None:
        if self.usable and (wanted := [name for name in modules if name not in self._asked_for]):
            self._asked_for.update(wanted)
            self._busy = in_background(self._preload(self._busy, Preload(wanted)))

    def learn_from(self, spec: ModelSpec) -> None:
        if self.usable and spec.lesson and spec.lesson not in self._lessons and len(self._lessons) < _MOST_LESSONS:
            self._lessons.add(spec.lesson)
            self._busy = in_background(self._preload(self._busy, Preload([], spec)))

    async def wait_until_ready(self) -> None:
        while not self._busy.done():
            await asyncio.wait([self._busy])
        if self._failure is not None:
            raise self._failure.copy()

    def request_fork(self, kind: Fork, control: ChildSocket, output: Output) -> None:
        """Only while it is ready. If it has died, nobody takes the descriptors and the caller sees its socket close."""
        with control.theirs as theirs, output.writer as writer:
            if self.usable:
                self._socket.send_descriptors([theirs.fileno(), writer.fileno()], kind.value)

    def retire(self) -> None:
        self._retired = True
        self._child.signal(signal.SIGKILL)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Held for an instance's whole life, since the two share their pages and a restart should be quick."""
        self.users += 1
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        try:
            yield
        finally:
            self.users -= 1
            if self.users == 0:
                self.last_needed = time.monotonic()
                self._idle_timer = asyncio.get_running_loop().call_later(_IDLE_LIFETIME_S, self.retire)

    async def _preload(self, earlier: asyncio.Task[None], request: Preload) -> None:
        await asyncio.wait([earlier])
        if self.usable:
            self._socket.send_descriptors([])
            await self._socket.send(request)
            await self._hear_ready()

    async def _hear_ready(self) -> None:
        self.booking.is_changing = True
        try:
            if isinstance(started := await self._socket.receive(), Started):
                self.modules = frozenset(started.modules)
                if self._busy is asyncio.current_task() and not self.has_been_ready:
                    self.has_been_ready = True
                    log.info("The %s launcher is ready after %.1f s.", self._key, time.monotonic() - self._began)
                if started.has_started_cuda:
                    log.info("An import started CUDA in the %s launcher, so its models start more slowly.", self._key)
                    self.has_started_cuda = True
                    self.retire()
            elif not self._retired:
                raise ServingError(await self._obituary())
        except Exception as error:
            self._failure = explain(error, f"The {self._key} launcher failed")
            self.retire()
        self.booking.sample()
        self.booking.is_changing = False

    async def _live(self, resources: contextlib.ExitStack) -> None:
        with resources:
            obituary = await self._obituary()
            if not self._retired and self.is_ready:
                log.warning("%s The next load starts another.", obituary)
            await self._child.end()
            await asyncio.wait([self._busy])  # before its socket is closed

    async def _obituary(self) -> str:
        return f"The {self._key} launcher {await asyncio.shield(self._child.exited)}.{self._output.last_words()}"


class Launchers:
    """The launchers that are running, of which there are only so many."""

    def __init__(self, children: Children, ledger: Ledger, variables: Mapping[str, str], scratch: Scratch) -> None:
        self._children = children
        self._scratch = scratch
        self._ledger = ledger
        self._variables = variables
        self._current: dict[LauncherKey, Launcher] = {}  # least recently used first

    def existing(self, key: LauncherKey) -> Launcher | None:
        launcher = self._current.get(key)
        if launcher and launcher.is_frozen:
            launcher.retire()
        return launcher if launcher and launcher.usable else None

    async def wait_for_a_turn_to_start(self, key: LauncherKey) -> None:
        """What one takes is known only once it is ready. Several that start in too little room would all be stopped."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_TO_START_S):
                while not self.existing(key):
                    starting = [each for each in self._current.values() if each.usable and not each.is_ready]
                    if not starting or self._ledger.free > _AMPLE_BYTES * (len(starting) + 1):
                        return
                    with contextlib.suppress(ServingError):
                        await starting[0].wait_until_ready()

    def get(self, key: LauncherKey) -> Launcher:
        launcher = self.existing(key) or self._start(key)
        self._current = {other: each for other, each in self._current.items() if each.usable and other != key}
        alike = [each for other, each in self._current.items() if other.gpu == key.gpu]
        if len(alike) >= _MOST_LAUNCHERS:
            # Its models live on without it. One that is still starting has loads waiting for it.
            spare = [each for each in alike if each.is_ready or not each.users]
            if spare:
                min(spare, key=lambda each: each.users > 0).retire()
        self._current[key] = launcher
        return launcher

    def _start(self, key: LauncherKey) -> Launcher:
        variables = model_environment(self._variables, key.gpu)
        return Launcher(key, self._children, self._ledger, variables, self._scratch.new_path("samples"))

    @contextlib.contextmanager
    def keeping(self, key: LauncherKey) -> Iterator[bool]:
        """Says if there is one, on any GPU. One that is starting is not kept: it may be why a load was just stopped."""
        found = [each for other, each in self._current.items() if other._replace(gpu=key.gpu) == key and each.usable]
        with contextlib.ExitStack() as stack:
            for each in found:
                if each.has_been_ready:
                    stack.enter_context(each.in_use())
            yield any(each.users for each in found)

    async def retire_an_idle_one(self, idle_s: float) -> bool:
        unused = (each for each in self._current.values() if each.usable and not each.users)
        idle = next((each for each in unused if each.last_needed + idle_s <= time.monotonic()), None)
        if idle is not None:
            idle.retire()
            await asyncio.wait([idle.finished])
        return idle is not None

    async def close(self) -> None:
        for launcher in self._current.values():
            launcher.retire()
        await asyncio.gather(*(launcher.finished for launcher in self._current.values()))


def packages_in(modules: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(set(map(package_of, modules))))
