"""The Linux calls that `os` and `fcntl` do not offer in every build of Python.

Python has a call only if the C library that it was compiled against had it. Portable builds, such
as conda-forge's and uv's, are compiled against a very old one. So these calls go to the C library
that is running, on every Python alike.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import re
import struct
import sys
import termios
import time
from functools import cache
from pathlib import Path

# From the kernel's headers. They are the same on every processor that NumPy is built for.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
_SYS_PIDFD_OPEN = 434
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8

_ITIMERSPEC = struct.Struct("@4l")
_PIDFD_INFO = struct.Struct("@Q52xi")  # its mask and its exit_code


def memfd_create(name: str) -> int:
    """An empty file in memory. It can be sealed, and it is closed on exec."""
    return _call("memfd_create", os.fsencode(name), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)


def seal_size(fd: int) -> None:
    """Fix a memfd's size for good, in every process that has it open."""
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)


def pidfd_open(pid: int) -> int:
    """A descriptor that turns readable when `pid` exits. It is closed on exec."""
    # The call is made by its number, because glibc has a function for it only from 2.36.
    return _call("syscall", *map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))


def tgkill(pid: int, thread: int, number: int) -> None:
    """Send a signal to one thread of a process."""
    _call("tgkill", pid, thread, number)


def timerfd_create() -> int:
    """A timer on the monotonic clock. It does not block, and it is closed on exec."""
    return _call("timerfd_create", time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)


def timerfd_settime(fd: int, nanoseconds: int) -> None:
    """Have the timer turn readable once, after this long. A closed timer ignores the call."""
    _libc().timerfd_settime(fd, 0, _ITIMERSPEC.pack(0, 0, *divmod(nanoseconds, 10**9)), None)


def map_private(size: int) -> int:
    """The address of `size` bytes of zeros. Unlike an `mmap` object's, it can be moved."""
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return _call_with_addresses("mmap", 0, size, protection, flags, -1, 0)


def move_mapping(address: int, size: int, target: int) -> None:
    """Move mapped pages to `target`, in place of whatever is mapped there."""
    _call_with_addresses("mremap", address, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, target)


def unmap(address: int, size: int) -> None:
    _call("munmap", ctypes.c_void_p(address), ctypes.c_size_t(size))


def discard_pages(address: int, size: int) -> None:
    """Free the memory under part of a shared mapping. Unlike `mmap.madvise`, it frees the GIL."""
    if _blocking_libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_REMOVE):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def unread_bytes(fd: int) -> int:
    """What a Unix socket has sent and its peer has yet to read, as the kernel counts memory."""
    return int.from_bytes(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def private_bytes(pid: int) -> int:
    """Resident memory, without the arena and mapped files; 0 once the process has gone."""
    try:
        _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_bytes().split()
    except (OSError, ValueError):
        return 0
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def proportional_bytes(pid: int) -> int:
    """Resident memory, with each page divided among its users, and without the arena."""
    try:
        text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except OSError:  # it has gone, or the kernel is gVisor
        return private_bytes(pid)
    kilobytes = dict(re.findall(r"^(Pss\w*): +(\d+)", text, re.MULTILINE))
    return int(kilobytes.get("Pss", 0)) - int(kilobytes.get("Pss_Shmem", 0)) << 10


def cpu_seconds(pid: int) -> float | None:
    """Of all its threads, and not of its children. None if there is no such process."""
    ticks = _status_fields(pid)[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") if ticks else None


def start_time(pid: int) -> bytes | None:
    """With its pid, this names a process for good. None if there is no such process."""
    return next(iter(_status_fields(pid)[19:]), None)


def exit_status(pid: int) -> int | None:
    """As `waitpid` would give it, for any process that has exited and is not reaped yet."""
    fields = _status_fields(pid)
    return int(fields[49]) if fields[49:] and fields[0] == b"Z" and int(fields[17]) <= 1 else None


def reaped_status(pidfd: int) -> int | None:
    """The same, once it has been reaped. The kernel keeps it from Linux 6.15 on."""
    try:
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    except OSError:
        return None
    known, status = _PIDFD_INFO.unpack(info)
    return int(status) if known & _PIDFD_INFO_EXIT else None


def _status_fields(pid: int) -> list[bytes]:
    """Those of /proc/PID/stat from the third on, since the second may hold spaces."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def _call_with_addresses(name: str, *arguments: int) -> int:
    getattr(_libc(), name).restype = ctypes.c_long
    return _call(name, *map(ctypes.c_long, arguments))


def _call(name: str, *arguments: object) -> int:
    function = getattr(_libc(), name, None)
    if function is None:
        raise OSError(errno.ENOSYS, f"this system's C library is too old: it has no {name}()")
    result: int = function(*arguments)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


@cache
def _libc() -> ctypes.PyDLL:
    # PyDLL keeps the GIL during a call, which is cheaper, and none of these calls blocks.
    return ctypes.PyDLL(None, use_errno=True)


@cache
def _blocking_libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
