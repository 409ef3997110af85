"""Looks after a host's CUDA context. It asks the driver itself, so it holds for any framework and any script."""

import ctypes
import functools
import os
import pkgutil
import threading

from sagemaker_mm.frameworks import FRAMEWORKS
from sagemaker_mm.system.linux import children_of, has_opened_a_gpu
from sagemaker_mm.wire.activity import Activity
from sagemaker_mm.wire.messages import BROKEN_GPU_EXIT_CODE, Assignment

# The errors after which, says cuda.h, the process must be started again. 710 is a device-side assert.
_STICKY = {214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}
_NOT_INITIALIZED = 3
_DEVICE = 0  # a host sees only its own
_ASK_WITHOUT_CUDA = "PYTORCH_NVML_BASED_CUDA_CHECK"
_WAS_TOLD_HOW_TO_ASK = _ASK_WITHOUT_CUDA in os.environ


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def keep_cuda_unstarted() -> None:
    """For a launcher. Libraries ask Torch for a GPU as they are imported, and asking CUDA would start it."""
    os.environ.setdefault(_ASK_WITHOUT_CUDA, "1")


def let_cuda_start() -> None:
    """For its child. Only CUDA knows whether the driver is new enough."""
    if not _WAS_TOLD_HOW_TO_ASK:
        os.environ.pop(_ASK_WITHOUT_CUDA, None)


def has_started_cuda() -> bool:
    driver = _driver()
    return driver is not None and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED


def is_using_the_gpu() -> bool:
    """This process, or a descendant. The open files of this one prove nothing: just asking for a GPU opens them."""
    driver = _driver()
    return bool(driver and _state(driver)[1]) or any(map(has_opened_a_gpu, children_of(os.getpid())))


def _state(driver: ctypes.CDLL) -> tuple[int, bool]:
    """CUDA's status, and whether there is a context."""
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    return driver.cuDevicePrimaryCtxGetState(_DEVICE, ctypes.byref(flags), ctypes.byref(is_active)), bool(is_active)


def _is_broken(driver: ctypes.CDLL) -> bool:
    """It neither makes a context nor waits for one."""
    (status, is_active), context = _state(driver), ctypes.c_void_p()
    if not status and is_active and not (status := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), _DEVICE)):
        if not (status := driver.cuCtxPushCurrent_v2(context)):  # the model may have run on another thread
            status = driver.cuStreamQuery(None)
            driver.cuCtxPopCurrent_v2(ctypes.byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(_DEVICE)
    return status in _STICKY


def exit_if_broken() -> None:
    """For when no call is in progress. Every further call would fail, so the manager is to start a new process."""
    if (driver := _driver()) and _is_broken(driver):
        os._exit(BROKEN_GPU_EXIT_CODE)


def exit_soon_if_broken(activity: Activity, after_s: float) -> None:
    """For a call on the port pair, whose answer is yet to be sent. A busy main thread will see for itself."""
    if (driver := _driver()) and _is_broken(driver):
        threading.Timer(after_s, lambda: activity.is_in_a_call or os._exit(BROKEN_GPU_EXIT_CODE)).start()


def return_gpu_memory(assignment: Assignment) -> None:
    """Of a model that has left a process which lives on. Placement and eviction go by what the device says is free."""
    if assignment.has_gpu and (release := FRAMEWORKS[assignment.spec.framework].gpu_releaser):
        pkgutil.resolve_name(release)()
