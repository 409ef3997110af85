"""Keeps one process forked ahead for each launcher, so that a load finds its process ready."""

import asyncio
import contextlib
import logging
import time
from typing import Any

from sagemaker_mm.errors import ServingError
from sagemaker_mm.manager.memory.bookings import Booking
from sagemaker_mm.manager.memory.ledger import Ledger
from sagemaker_mm.manager.processes.host import Host, open_plumbing
from sagemaker_mm.manager.processes.launchers import Launcher
from sagemaker_mm.manager.processes.reaper import Children
from sagemaker_mm.system.waiting import all_done, in_background
from sagemaker_mm.wire.messages import Fork, Started

log = logging.getLogger(__name__)

_FIRST_CALL_S = 0.01  # forking would slow the call that follows a load
_RUN_OF_LOADS_S = 0.1  # but after two loads this close together, a third is likely and must not wait


class _Spare:
    """One host that is forked, or about to be, and waits until it is claimed or its launcher ends."""

    def __init__(self, launcher: Launcher, children: Children, ledger: Ledger, delay_s: float) -> None:
        self._host: Host | None = None
        self._resources = contextlib.AsyncExitStack()
        loop = asyncio.get_running_loop()
        self._claimed, self._forked, self._released = (loop.create_future() for _ in range(3))
        self.life = in_background(self._live(launcher, children, ledger, delay_s))

    @property
    def is_unclaimed(self) -> bool:
        return not (self._claimed.done() or self.life.done())

    async def claim(self, stack: contextlib.AsyncExitStack, name: str) -> Host | None:
        """One that is still on its way is ready sooner than a new one would be."""
        self._claimed.set_result(None)
        try:
            if not self._forked.done():
                await _first_of(self._forked, self.life)
            host = self._host
            if host is None or host.child.exited.done() or host.child.is_frozen:
                return None
            stack.push_async_exit(self._resources.pop_all())
            host.output.label = name
            return host
        finally:
            self._released.set_result(None)

    async def _live(self, launcher: Launcher, children: Children, ledger: Ledger, delay_s: float) -> None:
        await all_done([self._claimed], delay_s)
        try:
            async with self._resources:
                with contextlib.suppress(ServingError):  # the load that started it says why it failed
                    await launcher.wait_until_ready()
                if not launcher.usable:
                    return
                control, output = open_plumbing(self._resources, "spare process")
                launcher.request_fork(Fork.SPARE, control, output)
                if isinstance(started := await control.receive(), Started):
                    child = children.watch(started.pid)
                    self._resources.push_async_callback(child.end)
                    with ledger.opened(Booking()) as booking:
                        ledger.attach(booking, child.pid)
                        booking.is_changing = False
                        self._host = Host(child, control, output, launcher)
                        self._forked.set_result(None)
                        await _first_of(self._released, child.exited, launcher.finished)
                        self._host = None
                        if not self._released.done():  # still booked, since it may hold all its launcher's pages
                            await child.end()
        except Exception as error:
            log.warning("The next load has no spare process, and will be slower: %s", error)


class Spares:
    """At most one for each launcher."""

    def __init__(self, children: Children, ledger: Ledger) -> None:
        self._children, self._ledger = children, ledger
        self._by_launcher: dict[Launcher, _Spare] = {}
        self._last_taken = 0.0

    async def take(self, launcher: Launcher, stack: contextlib.AsyncExitStack, name: str) -> Host | None:
        """The process ends when the stack unwinds."""
        spare = self._by_launcher.get(launcher)
        host = await spare.claim(stack, name) if spare and spare.is_unclaimed else None
        previous, self._last_taken = self._last_taken, time.monotonic()
        if host and self._last_taken - previous < _RUN_OF_LOADS_S:
            self.replenish(launcher, delay_s=0)
        return host

    def replenish(self, launcher: Launcher, delay_s: float = _FIRST_CALL_S) -> None:
        self._by_launcher = {each: spare for each, spare in self._by_launcher.items() if spare.is_unclaimed}
        if launcher.usable and launcher not in self._by_launcher:
            self._by_launcher[launcher] = _Spare(launcher, self._children, self._ledger, delay_s)

    async def wait_until_ended(self) -> None:
        """Those whose launchers have."""
        await all_done([spare.life for launcher, spare in self._by_launcher.items() if not launcher.usable], None)


async def _first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
