"""Decides what must go when the bookings together pass the budget."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from sagemaker_mm.errors import NoRoom, describe_size
from sagemaker_mm.manager.memory.bookings import NOTABLE_GROWTH, InstanceBooking
from sagemaker_mm.manager.memory.brake import Brake
from sagemaker_mm.manager.memory.ledger import SETTING, Ledger, NeverFits
from sagemaker_mm.settings import Mode
from sagemaker_mm.system.waiting import in_background

log = logging.getLogger(__name__)

_WORTH_A_STOP_S = 0.1
_SHARE_OF_THE_BLAME = 0.1  # of the largest overshoot. Stopping a load below it would only put off the next stop
_EXIT_S = 0.05
_FRUITLESS_PAUSE_S = 1


class WorthRetrying(NoRoom):
    """A load outgrew the budget. Its need is better known now, and in store mode admission waits for that much."""


class Budget:
    """`free_memory` frees something that nobody uses, waiting for that if told to, and says whether there was any."""

    def __init__(self, ledger: Ledger, free_memory: Callable[[bool], Awaitable[bool]], mode: Mode) -> None:
        self._ledger = ledger
        self._free_memory = free_memory
        self._mode = mode
        self._brake = Brake(ledger)
        self._relief: asyncio.Task[None] | None = None
        self._gave_up_at: float | None = None

    @contextlib.asynccontextmanager
    async def loading(
        self, stack: contextlib.AsyncExitStack, booking: InstanceBooking, is_restart: bool
    ) -> AsyncIterator[None]:
        """Admits a load, and interrupts it if it outgrows the budget. The booking closes when the stack unwinds."""
        stack.enter_context(self._ledger.opened(booking))
        # A restart takes back what it has just freed, and a lone model has nobody to protect from a wrong estimate.
        if is_restart:
            booking.reserved = self._ledger.need(booking)[0]
        elif self._mode is not Mode.SINGLE:
            await self._ledger.admit(booking, lambda: self._free_memory(True))
        began = time.monotonic()
        verdicts: list[NoRoom] = []

        def interrupt(verdict: NoRoom) -> None:
            if not verdicts:
                verdicts.append(verdict)
                scope.reschedule(0)

        try:
            async with asyncio.timeout(None) as scope:
                booking.stop = interrupt
                yield
                await self._confirm(booking, time.monotonic() - began)
        except TimeoutError:
            if not verdicts:
                raise
        finally:
            booking.stop = lambda verdict: None
        for verdict in verdicts:
            may_wait = self._mode is Mode.STORE and not is_restart and not isinstance(verdict, NeverFits)
            raise WorthRetrying(str(verdict)) if may_wait else verdict

    def has_room_for_another(self, booking: InstanceBooking) -> bool:
        return self._ledger.need(booking)[0] <= self._ledger.free

    def enforce(self) -> None:
        self._brake.adjust()
        if self._gave_up_at is None or time.monotonic() > self._gave_up_at + _FRUITLESS_PAUSE_S:
            self._relieving()

    def _relieving(self) -> asyncio.Task[None] | None:
        """The task that is bringing the server back within its budget, if it is over."""
        if self._ledger.excess <= 0:
            return None
        if self._relief is None or self._relief.done():
            self._relief = in_background(self._relieve())
            self._relief.add_done_callback(lambda _: self._brake.release())
        return self._relief

    async def _confirm(self, booking: InstanceBooking, took_s: float) -> None:
        """A load may have been too quick for any tick of the watch. Near the budget, nothing is left to estimates."""
        ledger = self._ledger
        booking.sample()
        if booking.unsurveyed and ledger.excess + sum(each.unsurveyed for each in ledger.bookings) > 0:
            ledger.is_stale = True
            await ledger.survey(took_s)
        if booking.is_worth_reading:
            await ledger.read([booking])
        if relief := self._relieving():
            await asyncio.shield(relief)
        booking.finish_loading()
        if booking.is_a_tenant:
            del ledger.bookings[booking]

    async def _relieve(self) -> None:
        ledger = self._ledger
        while ledger.excess > 0:
            ledger.is_stale = True
            self._brake.begin_step(may_evict=False)
            if not await ledger.survey(_WORTH_A_STOP_S):
                grown = sorted(ledger.instances, key=lambda each: each.growth)[-1:]
                await ledger.read([*grown, *(each for each in ledger.instances if each.is_loading)])
            self._brake.begin_step(may_evict=True)
            if ledger.excess > 0 and not await self._free_something():
                if self._gave_up_at is None:
                    used, budget = describe_size(ledger.used), describe_size(ledger.budget)
                    log.warning("The server uses %s, over its %s budget, but no model has grown.", used, budget)
                self._gave_up_at = time.monotonic()
                return

    async def _free_something(self) -> bool:
        ledger, instances = self._ledger, self._ledger.instances
        loads = [each for each in reversed(instances) if each.is_loading and each.load_size > NOTABLE_GROWTH]
        overshooting = [each for each in loads if each.load_size > each.reserved]  # newest first
        if hopeless := {each: size for each in overshooting if (size := self._appetite(each)) > ledger.capacity}:
            return await self._stop_loads(hopeless)
        grower = self._most_grown([each for each in instances if not each.is_loading])
        is_runaway = grower and ledger.is_runaway(grower)
        # One that is still growing is not excused by loads that are only a little over what they reserved.
        excuse = _SHARE_OF_THE_BLAME * grower.growth if grower and grower.is_growing else 0
        if grower and is_runaway and sum(each.load_size - each.reserved for each in overshooting) <= excuse:
            return await self._recycle(grower)
        if await self._free_memory(False):
            return True
        if blamed := _most_to_blame(overshooting) or ([] if grower else loads):
            return await self._stop_loads({each: each.load_size for each in _fewest_newest(blamed, ledger.excess)})
        return grower is not None and await self._recycle(grower)

    def _appetite(self, load: InstanceBooking) -> int:
        """An allocation may never be filled. It is taken at its word only where finding out would cost evictions."""
        is_a_guide = self._mode is Mode.STORE and not load.declared
        return max(load.load_size, load.largest_allocation() if is_a_guide else 0)

    def _most_grown(self, loaded: list[InstanceBooking]) -> InstanceBooking | None:
        """None if growth does not explain the excess. One that is within its memory_mb goes last."""
        grown = [each for each in loaded if each.growth >= NOTABLE_GROWTH]
        if sum(each.growth for each in grown) < (excess := self._ledger.excess):
            return None
        enough = [each for each in grown if each.growth >= excess] or grown
        return max(enough, key=lambda each: (each.used > each.declared, each.growth), default=None)

    async def _stop_loads(self, needs: dict[InstanceBooking, int]) -> bool:
        ledger = self._ledger
        stopped = [each for each in needs if each.is_loading and ledger.excess > 0]
        if [each for each in stopped if each.end_preparation()]:
            await asyncio.sleep(_EXIT_S)
            return True
        for booking in stopped:
            need, free = needs[booking], ledger.free + max(booking.load_size, booking.reserved)
            claim = (
                "needs at least {}" if need <= booking.load_size else "asks for {} at once (memory_mb overrides that)"
            )
            ledger.remember(booking, need)
            booking.stop(ledger.refusal(booking.name, need, claim.format(describe_size(need)), free))
        for booking in stopped:
            await booking.closed.wait()
        return True

    async def _recycle(self, booking: InstanceBooking) -> bool:
        booking.stop(
            NoRoom(
                f"was stopped for using {describe_size(booking.used)} of memory, {describe_size(booking.growth)} more "
                f"than when it loaded, which left too little of the server's budget of "
                f"{describe_size(self._ledger.budget)}. Look for a leak, send smaller requests, or raise {SETTING}"
            )
        )
        await booking.closed.wait()
        return True


def _most_to_blame(overshooting: list[InstanceBooking]) -> list[InstanceBooking]:
    overshoots = {each: each.load_size - each.reserved for each in overshooting}
    notable = _SHARE_OF_THE_BLAME * max(overshoots.values(), default=0)
    return [each for each, overshoot in overshoots.items() if overshoot >= notable]


def _fewest_newest(newest_first: list[InstanceBooking], excess: int) -> list[InstanceBooking]:
    """The newest loads that free enough, less those among them that the rest make needless."""
    chosen: list[InstanceBooking] = []
    freed = 0
    for booking in newest_first:
        if freed < excess:
            chosen.append(booking)
            freed += booking.load_size
    for booking in reversed(chosen[:]):
        if len(chosen) > 1 and freed - booking.load_size >= excess:
            chosen.remove(booking)
            freed -= booking.load_size
    return chosen
