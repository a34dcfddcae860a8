"""DLPack capsules, made and taken apart by NumPy, whose C deleters are safe on any thread.

NumPy knows neither bfloat16 nor GPUs. Such a tensor passes through it as uint16
or as CPU memory, with the capsule's header changed on the way. NumPy only
describes that memory and never reads it.

NumPy 1 does not know the versioned capsules of DLPack 1.0 either, so it is given
an unversioned one that describes the same memory.
"""

from __future__ import annotations

import ctypes
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from pb_runtime.arena.block import Array
from pb_runtime.wire import dtypes

CPU, CUDA, CUDA_MANAGED = 1, 2, 13

_UINT, _BFLOAT = 1, 4
_VERSION = (1, 0)
_READ_ONLY = 1  # a bit in the flags of a versioned capsule
# A capsule points at its name and does not copy it, so these must stay alive.
_CAPSULE_NAME = b"dltensor"
_VERSIONED_NAME, _USED_VERSIONED_NAME = b"dltensor_versioned", b"used_dltensor_versioned"
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class Header(ctypes.Structure):
    """A DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _Unversioned(ctypes.Structure):
    """A DLManagedTensor."""

    _fields_ = (("header", Header), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class _Versioned(ctypes.Structure):
    """A DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.PYFUNCTYPE(None, ctypes.c_void_p)),
        ("flags", ctypes.c_uint64),
        ("header", Header),
    )


class _Producer:
    """Offers a bare capsule to `np.from_dlpack`, which takes only objects."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, stream: Any = None) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU, 0


class _Described:
    """Memory that NumPy can make an array over, and the object that keeps it valid."""

    def __init__(self, owner: object, **interface: Any) -> None:
        self._owner = owner
        self.__array_interface__ = {"version": 3} | interface


def capsule_of(source: Any) -> Any:
    """What `source.__dlpack__` returns. It is given no stream, since TensorFlow refuses one."""
    try:
        return source.__dlpack__()
    except (BufferError, TypeError):
        # Read-only memory goes only into a versioned capsule, and some producers require `stream`.
        for options in ({"max_version": _VERSION}, {"stream": None}):
            with suppress(BufferError, TypeError):
                return source.__dlpack__(**options)
        raise


def _versioned(capsule: Any) -> _Versioned | None:
    if not _is_capsule(capsule, _VERSIONED_NAME):
        return None
    managed = _Versioned.from_address(_capsule_pointer(capsule, _VERSIONED_NAME))
    return managed if managed.major == _VERSION[0] else None  # another has another layout


def header_of(capsule: Any) -> Header | None:
    """None for anything but an unused capsule."""
    if _is_capsule(capsule, _CAPSULE_NAME):
        return Header.from_address(_capsule_pointer(capsule, _CAPSULE_NAME))
    managed = _versioned(capsule)
    return None if managed is None else managed.header


def export(
    address: int, shape: tuple[int, ...], dtype: str, device: tuple[int, int], owner: object
) -> Any:
    """A capsule over contiguous memory, which keeps `owner` until its consumer lets go."""
    typestr = dtypes.to_numpy("UINT16" if dtype == "BF16" else dtype).str
    described = _Described(owner, data=(address, False), shape=shape, typestr=typestr)
    capsule = np.asarray(described).__dlpack__()
    header = header_of(capsule)
    assert header is not None
    header.device_type, header.device_id = device
    if dtype == "BF16":
        header.code = _BFLOAT
    return capsule


def consume(capsule: Any, header: Header) -> tuple[Array, np.dtype[Any]]:
    """An array whose `base` owns the capsule's memory, and the type of its values.

    The array is writable unless the capsule says otherwise, and must not be read if the memory
    is a GPU's. Raises BufferError or RuntimeError.
    """
    found = header.device_type, header.code
    if header.device_type in (CUDA, CUDA_MANAGED):
        header.device_type = CPU
    if header.code == _BFLOAT:
        header.code = _UINT
    try:
        managed = _versioned(capsule)
        array = _take(capsule) if managed is None else _take_versioned(capsule, managed)
    finally:
        header.device_type, header.code = found
    return array, dtypes.to_numpy("BF16") if header.code == _BFLOAT else array.dtype


def _take(capsule: Any, read_only: bool = False, owner: object = None) -> Array:
    """NumPy makes an unversioned capsule's memory read-only, so we describe it anew."""
    taken = np.from_dlpack(_Producer(capsule))
    interface = taken.__array_interface__ | {"data": (taken.ctypes.data, read_only)}
    # A tuple lets go of its last item first, so NumPy has finished before `owner` goes.
    return np.asarray(_Described((owner, taken.base), **interface))


def _take_versioned(capsule: Any, managed: _Versioned) -> Array:
    stand_in = _Unversioned(managed.header)  # it has no deleter, so NumPy frees nothing
    unversioned = _new_capsule(ctypes.addressof(stand_in), _CAPSULE_NAME, None)
    array = _take(unversioned, bool(managed.flags & _READ_ONLY), stand_in)
    _rename_capsule(capsule, _USED_VERSIONED_NAME)
    if managed.deleter:
        weakref.finalize(stand_in, managed.deleter, ctypes.addressof(managed)).atexit = False
    return array
