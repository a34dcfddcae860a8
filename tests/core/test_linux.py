"""The Linux calls that we make ourselves. `make test-conda` runs them where Python has none."""

import errno
import os
import select
import subprocess

import pytest

from pb_runtime import linux


def test_a_pidfd_turns_readable_when_its_process_exits():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        try:
            fd = linux.pidfd_open(child.pid)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EPERM):
                raise
            pytest.skip("this kernel or sandbox has no pidfd")
        with open(fd, "rb") as pidfd:
            assert select.select([pidfd], [], [], 0)[0] == []
            child.stdin.close()
            assert select.select([pidfd], [], [], 20)[0] == [pidfd]


def test_a_memfd_is_not_left_to_programs_that_the_host_starts():
    with open(linux.memfd_create("test"), "rb") as file:
        assert not os.get_inheritable(file.fileno())


def test_a_failed_call_raises_with_its_errno():
    with pytest.raises(OSError) as failure:
        linux.memfd_create("n" * 1000)
    assert failure.value.errno == errno.EINVAL
