"""Finds each instance a host, by fork where that is safe and by exec where it is not."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import AsyncIterator, Iterator, Sequence

from sagemaker_mm.errors import ServingError
from sagemaker_mm.frameworks import FRAMEWORKS
from sagemaker_mm.manager.memory.bookings import InstanceBooking
from sagemaker_mm.manager.memory.ledger import Ledger
from sagemaker_mm.manager.processes.host import Host, open_plumbing
from sagemaker_mm.manager.processes.launchers import LauncherKey, Launchers, model_environment, packages_in
from sagemaker_mm.manager.processes.reaper import Children
from sagemaker_mm.manager.processes.spares import Spares
from sagemaker_mm.protocols import PROTOCOLS
from sagemaker_mm.settings import Mode, Settings
from sagemaker_mm.specs.model import ModelSpec
from sagemaker_mm.system.cgroups import usable_cpus
from sagemaker_mm.system.scratch import Scratch
from sagemaker_mm.wire.messages import Assignment, Fork, Serving, Started

_LONGEST_TURN_S = 1
_LEAST_PATIENCE_S, _BYTES_WORTH_A_SECOND = 0.1, 2 * 2**20


class Hosts:
    """Owns the launchers and the spares."""

    def __init__(self, children: Children, ledger: Ledger, settings: Settings, board_fd: int, scratch: Scratch) -> None:
        self._children = children
        self._ledger = ledger
        self._board_fd = board_fd
        self._variables = settings.environment
        self._has_binary = settings.tfs_binary is not None
        at_once = min(64, max(4, 2 * usable_cpus()))
        self._forks, self._loads = asyncio.Semaphore(at_once), asyncio.Semaphore(at_once)
        self._launchers = Launchers(children, ledger, settings.environment, scratch)
        self._spares = Spares(children, ledger)
        self._starting_cuda: set[LauncherKey] = set()
        self._for_grpc = (
            [] if settings.grpc_port is None else [name for each in PROTOCOLS.values() for name in each.grpc_reader]
        )
        self._expects_more_loads = settings.mode is not Mode.SINGLE

    async def close(self) -> None:
        await self._launchers.close()
        await self._spares.wait_until_ended()

    @contextlib.contextmanager
    def keeping_launcher(self, spec: ModelSpec, booking: InstanceBooking) -> Iterator[None]:
        """So that making room for a model does not retire the launcher that it is about to need."""
        with self._launchers.keeping(key := self.key(spec, gpu=None)) as has_one:
            booking.missing_launcher = None if has_one else key
            yield

    async def retire_an_idle_launcher(self, idle_s: float) -> bool:
        if has_retired := await self._launchers.retire_an_idle_one(idle_s):
            await self._spares.wait_until_ended()
        return has_retired

    async def load(
        self,
        stack: contextlib.AsyncExitStack,
        assignment: Assignment,
        gpu: str | None,
        ports: Sequence[socket.socket],
        booking: InstanceBooking,
    ) -> tuple[Host, Serving]:
        """The host ends when the stack unwinds."""
        code, key = assignment.spec.code, self.key(assignment.spec, gpu)
        booking.has_children = True  # weights are prepared for sharing in a child
        try:
            host = await self.start(stack, assignment, gpu, booking)
            async with _turn(self._loads, _patience_s(assignment.spec)):
                serving = await host.load(stack, assignment, self._board_fd, ports)
        finally:
            if self._expects_more_loads and (launcher := self._launchers.existing(key)):
                self._spares.replenish(launcher)
        booking.has_children = bool(code or assignment.binary)
        return host, serving

    async def start(
        self, stack: contextlib.AsyncExitStack, assignment: Assignment, gpu: str | None, booking: InstanceBooking
    ) -> Host:
        """One that suits the assignment, and has yet to be given it."""
        code, key = assignment.spec.code, self.key(assignment.spec, gpu)
        leaves_cuda_alone = FRAMEWORKS[key.framework].forks_for_a_gpu and key not in self._starting_cuda
        # CUDA does not survive a fork, and a framework reads its variables as it is imported.
        may_fork = (gpu is None or leaves_cuda_alone) and not (code and code.sets_variables)
        forked = await self._fork(stack, key, assignment, booking) if may_fork else None
        host = forked or await self._exec(stack, assignment, gpu)
        self._ledger.attach(booking, host.child.pid)
        return host

    def key(self, spec: ModelSpec, gpu: str | None) -> LauncherKey:
        in_binary = self._has_binary and bool(FRAMEWORKS[spec.framework].binary_module)
        packages = packages_in(spec.code.heavy_imports) if spec.code else ()
        if spec.environment is None:
            return LauncherKey(spec.framework, in_binary, gpu, packages)
        return LauncherKey(spec.framework, in_binary, gpu, packages, spec.environment, os.stat(spec.environment).st_ino)

    async def _fork(
        self, stack: contextlib.AsyncExitStack, key: LauncherKey, assignment: Assignment, booking: InstanceBooking
    ) -> Host | None:
        """None if the launcher has started CUDA, or imported a module that would silently win over the model's own."""
        code = assignment.spec.code
        for _ in range(3):  # the launcher may have died a moment ago
            await self._launchers.wait_for_a_turn_to_start(key)
            launcher = self._launchers.get(key)
            stack.enter_context(launcher.in_use())
            launcher.preload([*(code.heavy_imports if code else ()), *assignment.spec.preloads, *self._for_grpc])
            if self._expects_more_loads:
                launcher.learn_from(assignment.spec)
            if not launcher.modules:
                booking.launcher = launcher.booking
            await launcher.wait_until_ready()
            async with _turn(self._forks, None):
                await launcher.wait_until_ready()  # another model may have taught it something meanwhile
                if launcher.has_started_cuda:
                    self._starting_cuda.add(key)
                    return None
                if code and launcher.modules.intersection(code.own_modules) - sys.stdlib_module_names:
                    return None
                if _suits_a_spare(assignment) and (spare := await self._spares.take(launcher, stack, assignment.name)):
                    return self._own(stack, spare, assignment)
                await launcher.wait_until_ready()
                control, output = open_plumbing(stack, assignment.name)
                launcher.request_fork(Fork.NOW, control, output)
                # Cancelled here, we close the socket; the child, which holds nothing yet, then exits by itself.
                started = await control.receive()
            if isinstance(started, Started):
                host = Host(self._children.watch(started.pid), control, output, launcher)
                return self._own(stack, host, assignment)
            launcher.retire()
        raise ServingError(f"Model {assignment.name} failed to start: the {key} launcher keeps dying. See the log.")

    async def _exec(self, stack: contextlib.AsyncExitStack, assignment: Assignment, gpu: str | None) -> Host:
        spec, variables = assignment.spec, model_environment(self._variables, gpu)
        arguments = [str(os.getpid()), spec.environment or "", *(spec.code.import_paths if spec.code else [])]
        async with _turn(self._loads, None):
            control, output = open_plumbing(stack, assignment.name)
            with control.theirs as theirs, output.writer as out:
                child = self._children.spawn_module("sagemaker_mm.worker", arguments, variables, theirs, out.fileno())
            host = self._own(stack, Host(child, control, output), assignment)
            if await control.receive() is None:
                raise await host.cause_of_death(f"Model {assignment.name} failed to start")
        return host

    def _own(self, stack: contextlib.AsyncExitStack, host: Host, assignment: Assignment) -> Host:
        if assignment.spec.code or assignment.binary:
            stack.push_async_callback(self._children.end_strays_of, host.child)
        stack.push_async_callback(host.child.end)
        return host


def _suits_a_spare(assignment: Assignment) -> bool:
    sample = FRAMEWORKS[assignment.spec.framework].sample
    return not (sample and sample.starts_pools) or assignment.threads == assignment.inter_op_threads == 1


@contextlib.asynccontextmanager
async def _turn(turns: asyncio.Semaphore, patience_s: float | None) -> AsyncIterator[None]:
    """Spreads out a rush. A slow holder gives its turn up, and a waiter goes without one when its patience ends."""
    with contextlib.ExitStack() as turn:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                await turns.acquire()
            turn.callback(turns.release)
            turn.callback(asyncio.get_running_loop().call_later(_LONGEST_TURN_S, turn.close).cancel)
        yield


def _patience_s(spec: ModelSpec) -> float:
    """A small load adds little to a rush, and would lose the most by waiting behind slow ones."""
    return _LEAST_PATIENCE_S + spec.size_bytes / _BYTES_WORTH_A_SECOND
