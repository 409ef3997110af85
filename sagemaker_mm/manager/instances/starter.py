"""Starts one instance of a model. All that it acquires is on one stack, and every way out unwinds that stack."""

import contextlib
import itertools
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass

from sagemaker_mm.errors import PortTaken, ServingError
from sagemaker_mm.manager.instances.assignments import Assignments
from sagemaker_mm.manager.instances.running import Directory, Instance
from sagemaker_mm.manager.instances.sharing import Sharing
from sagemaker_mm.manager.memory.bookings import InstanceBooking
from sagemaker_mm.manager.memory.budget import Budget, WorthRetrying
from sagemaker_mm.manager.memory.shared_bookings import TenantBooking
from sagemaker_mm.manager.processes.hosts import Hosts
from sagemaker_mm.manager.processes.shared_host import HostLost, MustBeAlone
from sagemaker_mm.manager.resources.gpus import GpuRanOut
from sagemaker_mm.manager.resources.leases import Resources
from sagemaker_mm.specs.model import ModelSpec
from sagemaker_mm.wire.messages import InstanceInfo

log = logging.getLogger(__name__)

_PORT_ATTEMPTS, _HOST_ATTEMPTS, _MEMORY_ATTEMPTS = 3, 3, 20


@dataclass(frozen=True, slots=True)
class Starter:
    """Knows the order in which an instance gets its memory, its leases and its host, and when to try again."""

    resources: Resources
    budget: Budget
    assignments: Assignments
    hosts: Hosts
    directory: Directory
    sharing: Sharing

    @contextlib.asynccontextmanager
    async def running(self, name: str, spec: ModelSpec, is_restart: bool, shares: bool) -> AsyncIterator[Instance]:
        """Raises MustBeAlone if it turns out that the model cannot share."""
        start = self._start_as_a_tenant if shares else self._start
        for attempt in itertools.count(1):
            async with contextlib.AsyncExitStack() as stack:
                try:
                    instance = await start(stack, name, spec, is_restart)
                except PortTaken as taken:
                    if attempt >= _PORT_ATTEMPTS:
                        raise ServingError(f"Model {name} failed to load on {attempt} port pairs: {taken}") from None
                    log.warning("[%s] %s Trying another pair.", name, taken)
                except HostLost as lost:
                    if attempt >= _HOST_ATTEMPTS:
                        raise MustBeAlone(str(lost)) from None
                except WorthRetrying:
                    if attempt >= _MEMORY_ATTEMPTS:
                        raise
                except GpuRanOut as full:
                    await stack.aclose()
                    if attempt >= _MEMORY_ATTEMPTS or not await self.resources.make_gpu_room(full.gpu, spec, attempt):
                        raise
                else:
                    yield instance
                    return

    async def _start(self, stack: contextlib.AsyncExitStack, name: str, spec: ModelSpec, is_restart: bool) -> Instance:
        slot, activity = stack.enter_context(self.resources.board.lease())
        booking = InstanceBooking(name, spec, activity)
        stack.enter_context(self.hosts.keeping_launcher(spec, booking))
        async with self.budget.loading(stack, booking, is_restart):
            ports, gpu = await self.resources.lease(stack, name, spec)
            booking.has_all_it_needs = True
            gpu_id = gpu.id if gpu else None
            assignment = stack.enter_context(self.assignments.made(name, spec, gpu_id, slot))
            listeners = ports.listeners if ports else ()
            with gpu.loading() if gpu else contextlib.nullcontext():
                host, serving = await self.hosts.load(stack, assignment, gpu_id, listeners, booking)
        rest, grpc = (ports.rest, ports.grpc) if ports else (None, None)
        info = InstanceInfo(host.child.pid, rest, grpc, gpu_id, serving.device)
        booking.stop = lambda verdict: host.child.condemn(str(verdict), ran_out_of_memory=True)
        return stack.enter_context(self.directory.listing(Instance(assignment, info, host, booking, serving.summary)))

    async def _start_as_a_tenant(
        self, stack: contextlib.AsyncExitStack, name: str, spec: ModelSpec, is_restart: bool
    ) -> Instance:
        slot, activity = stack.enter_context(self.resources.board.lease())
        booking = TenantBooking(name, spec, activity)
        with self.hosts.keeping_launcher(spec, booking):
            async with self.budget.loading(stack, booking, is_restart):
                gpu = await self.resources.lease_gpu(stack, name, spec, shares=True)
                with gpu.loading() if gpu else contextlib.nullcontext():
                    tenant = await self.sharing.load(stack, spec, slot, gpu.id if gpu else None, booking)
        return stack.enter_context(self.directory.listing(tenant))
