"""Totals the bookings, admits loads, and remembers what each model cost."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar

from sagemaker_mm.errors import NoRoom, describe_size
from sagemaker_mm.manager.memory.bookings import Booking, InstanceBooking, Reading, ServerBooking
from sagemaker_mm.system.linux import children_of, mark_on
from sagemaker_mm.system.waiting import all_done

B = TypeVar("B", bound=Booking)

SETTING = "SAGEMAKER_MM_MEMORY_LIMIT_MB"
_FILLED_BY_LOADS = 0.95  # the rest is for the memory that calls use
_RUNAWAY_SHARE = 0.25  # of the budget. Idle models are not evicted to feed growth beyond this
_LEAST_ESTIMATE = 8 * 2**20
_MOST_REMEMBERED = 100_000
_STOPPED_LOAD_MEMORY_S = 300  # it may have been a freak, so it is tried again in the end
# How long a survey may take, if it is to precede each decision.
_WORTH_AN_EVICTION_S, _WORTH_A_REFUSAL_S = 0.03, 1.0
_LONGEST_WAIT_FOR_LOADS_S = 30  # half of the time that SageMaker allows a load
_LOOK_AGAIN_S = 0.02


class NeverFits(NoRoom):
    """Unloading other models would not help."""


class Ledger:
    """Its total is the sum of proportional set sizes, so that shared pages count once."""

    def __init__(self, budget: int, shares_weights: bool) -> None:
        self._shares_weights = shares_weights
        self.budget = budget
        self.server = ServerBooking()
        self.bookings: dict[Booking, None] = {self.server: None}  # oldest first
        self.is_stale = True
        self.survey_ended = self.survey_took_s = 0.0
        self._left_behind = 0  # shares of closed bookings, which others now hold
        self._remembered: dict[object, tuple[int, float]] = {}  # bytes, and until when
        self._server_members: list[int] = []
        self.closings = 0
        self._admitting = asyncio.Lock()
        self._surveying = asyncio.Lock()

    @property
    def used(self) -> int:
        return self._left_behind + sum(each.own + each.share for each in self.bookings)

    @property
    def free(self) -> int:
        """For another load. Bodies that the front end holds for a moment make nothing be evicted or refused."""
        booked = self._left_behind + sum(max(each.own + each.share, each.reserved) for each in self.bookings)
        return int(self.budget * _FILLED_BY_LOADS) - booked + self.server.growth

    @property
    def capacity(self) -> int:
        """What would be free with no model loaded."""
        return max(0, int(self.budget * _FILLED_BY_LOADS) - self.server.used + self.server.growth)

    @property
    def excess(self) -> int:
        """Over the budget. The bodies that the front end holds count only against a runaway that is still growing.

        So does as much of the room for calls as other models are using. Theirs come too suddenly for any sampling.
        """
        over, for_calls = self.used - self.budget, int(self.budget * (1 - _FILLED_BY_LOADS))
        if over + for_calls > 0 and (runaways := self.growing_runaways):
            others = (each for each in self.instances if each not in runaways)
            return over + min(for_calls, sum(max(each.recent_growth, each.reserved) for each in others))
        return over - self.server.growth

    @property
    def growing_runaways(self) -> set[InstanceBooking]:
        return {each for each in self.instances if each.is_growing and self.is_runaway(each)}

    def is_runaway(self, booking: InstanceBooking) -> bool:
        has_grown_far = not booking.is_loading and booking.growth > _RUNAWAY_SHARE * self.budget
        return has_grown_far and booking.used > booking.declared

    @property
    def instances(self) -> list[InstanceBooking]:
        return [each for each in self.bookings if isinstance(each, InstanceBooking)]

    @property
    def has_a_load_under_way(self) -> bool:
        return any(each.is_loading and each.has_all_it_needs for each in self.instances)

    @contextlib.contextmanager
    def opened(self, booking: B) -> Iterator[B]:
        self.bookings[booking] = None
        try:
            yield booking
        finally:
            self.bookings.pop(booking, None)
            self._left_behind += booking.share
            self.closings += 1
            self.is_stale |= booking.pid is not None
            if isinstance(booking, InstanceBooking):
                booking.closed.set()

    def attach(self, booking: Booking, pid: int) -> None:
        booking.attach(pid)
        self.is_stale = True
        if pid in self.server.adopted:  # a survey met it before its booking did
            self.server.adopted.remove(pid)
            self.server.sample()

    def remember(self, booking: InstanceBooking, size: int) -> None:
        """SageMaker downloads a model anew for each load, so a measurement also stands for its name and size."""
        if booking.is_loading:
            until, launchers = time.monotonic() + _STOPPED_LOAD_MEMORY_S, booking.load_size - booking.used
            if booking.pid is not None:
                self._remembered[booking.fingerprint] = size - launchers, until
            if launchers and booking.missing_launcher:  # that is no part of its need once the launcher is there
                self._remembered[booking.missing_launcher] = launchers, until
        else:
            for key in (booking.fingerprint, (booking.name, booking.file_bytes)):
                self._remembered[key] = size, math.inf
        while len(self._remembered) > _MOST_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]

    async def admit(self, booking: InstanceBooking, make_room: Callable[[], Awaitable[bool]]) -> None:
        """Reserves what the load is expected to need, or raises."""
        need, basis = self.need(booking)
        claim = f"needs {describe_size(need)} ({basis})"
        if (together := booking.declared * booking.instances) > self.capacity and booking.instances > 1:
            claim = f"needs {describe_size(together)} (its memory_mb, for {booking.instances} instances)"
            raise self.refusal(booking.name, together, claim, self.free)
        if need > self.capacity:
            await self.survey(_WORTH_A_REFUSAL_S)
        if need > self.capacity:
            raise self.refusal(booking.name, need, claim, self.free)
        if self._admitting.locked() or need > self.free:
            turn = asyncio.create_task(self._reserve_in_turn(booking, need, make_room))
            try:
                # Those ahead get a moment to take the room that they are making. Then whatever fits goes past them.
                await all_done([turn], _LOOK_AGAIN_S)
                while not turn.done() and need > self.free:
                    await all_done([turn], _LOOK_AGAIN_S)
                if turn.done() and not turn.result():
                    raise self.refusal(booking.name, need, claim, self.free)
            finally:
                turn.cancel()
        booking.reserved = need

    def refusal(self, name: str, need: int, claim: str, free: int) -> NoRoom:
        budget = describe_size(self.budget)
        if need > self.capacity:
            return NeverFits(
                f"Memory exhausted: model {name} {claim} and could never fit. With no other model loaded, "
                f"{describe_size(self.capacity)} of the {budget} budget would be free. "
                f"Raise {SETTING}, or use a machine with more memory."
            )
        return NoRoom(
            f"Memory exhausted: model {name} {claim}, and {describe_size(max(0, free))} of the {budget} budget "
            f"is free. Unload a model, or raise {SETTING}."
        )

    async def survey(self, most_cost_s: float = math.inf) -> bool:
        """Reads every booking exactly, unless that takes longer than it is worth."""
        if self.survey_took_s > most_cost_s:
            return False
        async with self._surveying:
            if self.is_stale:
                self.is_stale, began, left_behind = False, time.monotonic(), self._left_behind
                self._assign_adopted_processes()
                bookings, closings = list(self.bookings), self.closings
                await self.read(bookings, surveyed=True)
                if self.closings != closings:
                    await self._recover_shares([each for each in bookings if each in self.bookings])
                if (members := self.server.pids()) != self._server_members:
                    self._server_members = members
                    self.server.settle()
                self._left_behind -= left_behind
                self.survey_ended = time.monotonic()
                self.survey_took_s = self.survey_ended - began
        return True

    async def read(self, bookings: Sequence[Booking], surveyed: bool = False) -> None:
        for booking, reading in await _readings_of(bookings):
            booking.correct(reading, surveyed)

    def need(self, booking: InstanceBooking) -> tuple[int, str]:
        """In bytes, and how that is known."""
        size, basis = self._own_need(booking)
        if launchers := self._recall(booking.missing_launcher):
            return size + launchers, f"at least {describe_size(launchers)} of it to start its framework"
        return size, basis

    def _recall(self, key: object) -> int:
        size, until = self._remembered.get(key, (0, 0))
        return size if until > time.monotonic() else 0

    def _own_need(self, booking: InstanceBooking) -> tuple[int, str]:
        if booking.declared:
            return booking.declared, "its memory_mb"
        for key in (booking.fingerprint, (booking.name, booking.file_bytes)):
            if size := self._recall(key):
                return size, "as measured last time"
        if booking.estimate:
            return booking.estimate, "estimated from its files; memory_mb overrides that"
        could_share = self._shares_weights and booking.file_bytes > _LEAST_ESTIMATE
        if could_share and any(
            each.file_bytes == booking.file_bytes and not each.is_loading for each in self.instances
        ):
            return booking.file_bytes // 4 + _LEAST_ESTIMATE, "estimated as a variant of a loaded model"
        return booking.file_bytes + _LEAST_ESTIMATE, "estimated from its files; memory_mb overrides that"

    async def _reserve_in_turn(
        self, booking: InstanceBooking, need: int, make_room: Callable[[], Awaitable[bool]]
    ) -> bool:
        give_up = time.monotonic() + _LONGEST_WAIT_FOR_LOADS_S
        async with self._admitting:
            worth_s = 0 if booking.is_a_tenant else _WORTH_AN_EVICTION_S  # evicting its like costs less than any survey
            while need > self.free and not await self._fits_after_survey(need, worth_s):
                if need <= self.capacity and await make_room():
                    continue
                # A refusal has SageMaker evict a model, and a load under way may need less than it has reserved.
                unsettled = sum(max(each.reserved, each.used) for each in self.bookings if each.reserved)
                if need <= self.free + unsettled and time.monotonic() < give_up:
                    await asyncio.sleep(_LOOK_AGAIN_S)
                elif not await self._fits_after_survey(need, _WORTH_A_REFUSAL_S):
                    return False
            booking.reserved = need
        return True

    async def _fits_after_survey(self, need: int, most_cost_s: float) -> bool:
        await self.survey(most_cost_s)
        return need <= self.free

    async def _recover_shares(self, surveyed: list[Booking]) -> None:
        """One that left before it was read took its share out of the total. Most of that falls to its launcher."""
        lenders = [each for each in surveyed if not isinstance(each, InstanceBooking)]
        for booking, reading in await _readings_of(lenders):
            if reading.proportional > booking.used:
                booking.correct(reading, surveyed=True)

    def _assign_adopted_processes(self) -> None:
        by_pid = {each.pid: each for each in self.bookings}
        adopted: dict[Booking, list[int]] = {each: [] for each in self.bookings}
        for pid in children_of(os.getpid()):
            if pid not in by_pid:
                adopted[by_pid.get(mark_on(pid) or -1, self.server)].append(pid)
        for booking, pids in adopted.items():
            booking.adopted = pids


async def _readings_of(bookings: Sequence[Booking]) -> list[tuple[Booking, Reading]]:
    return await asyncio.to_thread(lambda: [(each, each.read()) for each in bookings if each.pid])
