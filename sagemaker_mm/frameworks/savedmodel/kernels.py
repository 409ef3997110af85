"""Builds TensorFlow's registries in a launcher, without a graph or a session.

Either would start threads, which a fork loses, and seed a generator that nothing can seed again: every host would
then draw the same random numbers.
"""

import contextlib
import ctypes
from collections.abc import Callable

from tensorflow.python.framework import kernels, op_def_registry

from sagemaker_mm.tfs_api.tensorflow_import import tf

_ADD_XLA_KERNELS = "_ZN10tensorflow13XlaOpRegistry26RegisterCompilationKernelsEv"


def build_registries() -> None:
    """A first session adds XLA's kernels, and the next look-up copies the whole registry, which is tens of MiB."""
    op_def_registry.get("NoOp")
    with contextlib.suppress(OSError, AttributeError):  # a model may bring any release of TensorFlow
        ctypes.CDLL(f"{tf.sysconfig.get_lib()}/libtensorflow_cc.so.2")[_ADD_XLA_KERNELS]()
    kernels.get_registered_kernels_for_op("NoOp")
    with contextlib.suppress(OSError, AttributeError):
        _multiply(ctypes.CDLL(f"{tf.sysconfig.get_lib()}/libtensorflow_framework.so.2").dnnl_sgemm)


def _multiply(sgemm: Callable[..., int]) -> None:
    """On this thread. oneDNN generates the code of all its products of matrices for the first one."""
    plain, size, factor = ctypes.c_char(b"N"), ctypes.c_int64(2), ctypes.c_float(1)
    left, right, product = ((ctypes.c_float * 4)() for _ in range(3))
    sgemm(plain, plain, size, size, size, factor, left, size, right, size, factor, product, size)
