"""Each doorbell arrives once and in order, by the slot or by the socket, whoever runs when."""

import mmap
import socket
from collections import deque
from concurrent.futures import Future
from contextlib import closing
from random import Random
from unittest.mock import Mock

import pytest

from pb_runtime.host.channel import Channel
from pb_runtime.loop.reactor import Reactor, Waiter
from pb_runtime.wire import doorbell
from pb_runtime.wire import mailbox as mailbox_module
from pb_runtime.wire.mailbox import BATCH_BLOCK_AT, Mailbox
from pb_runtime.wire.structs import Doorbell

NUDGE = bytes([doorbell.NUDGE])


def bell(token, kind=doorbell.RESPONSES, releases=0):
    return Doorbell.pack(kind, 0, 0, token, 0) + bytes(8 * releases)


class Pair:
    """A stub's mailbox and the host's, on one thread, with a deque for their socket."""

    def __init__(self, monkeypatch):
        memory = mmap.mmap(-1, BATCH_BLOCK_AT)
        self.stub, self.host = Mailbox(memory, is_host=False), Mailbox(memory, is_host=True)
        self.socket, self.arrived = deque(), []
        self._monkeypatch = monkeypatch

    def offer(self, datagram, meanwhile=(), afterwards=()):
        """Run `meanwhile` during the wait for an acknowledgement, and `afterwards` too late."""

        def patience():
            for step in meanwhile:
                yield step()
            for step in afterwards:
                step()

        self._monkeypatch.setattr(mailbox_module, "_PATIENCE", patience())
        return self.stub.offer(datagram)

    def send(self, datagram, **steps):
        if datagram[0] >= doorbell.UNORDERED or (datagram := self.offer(datagram, **steps)):
            self.socket.append(datagram)

    def read(self):
        if self.host.spotted:
            self.arrived.append(self.host.take())
        elif self.socket and (datagram := self.host.open(self.socket.popleft())):
            self.arrived.append(datagram)

    def read_all(self):
        while self.host.spotted or self.socket:
            self.read()
        return self.arrived


@pytest.fixture
def pair(monkeypatch):
    return Pair(monkeypatch)


def ordered(datagrams):
    return [each for each in datagrams if each[0] < doorbell.UNORDERED]


@pytest.mark.parametrize("seed", range(10))
def test_every_doorbell_arrives_once_and_in_order(pair, seed):
    random, sent = Random(seed), []

    def steps(most):
        choices = [pair.read, pair.host.watch, pair.host.look_away]
        return random.choices(choices, [4, 4, 1], k=random.randrange(most))

    kinds = [doorbell.RESPONSES, doorbell.SEGMENT, doorbell.DROPPED]
    for token, kind in enumerate(random.choices(kinds, [8, 1, 1], k=300)):
        for step in steps(10):
            step()
        sent.append(bell(token, kind, releases=random.choice([0, 0, 8, 9])))
        pair.send(sent[-1], meanwhile=steps(4), afterwards=steps(4))
    arrived = pair.read_all()
    assert sorted(arrived) == sorted(sent) and ordered(arrived) == ordered(sent)
    # An unordered doorbell may be overtaken, but overtakes none.
    for at, each in enumerate(sent):
        assert set(ordered(sent[:at])) <= set(arrived[: arrived.index(each)])


def test_only_a_doorbell_that_is_acknowledged_needs_no_datagram(pair):
    assert pair.offer(bell(1)) == pair.host.open(bell(1)) == bell(1)
    assert not pair.host.watch()
    assert pair.offer(bell(2), meanwhile=[pair.host.watch]) == b""
    assert pair.host.take() == bell(2)
    assert not pair.host.watch()
    assert pair.offer(bell(3)) == NUDGE
    assert [pair.host.open(NUDGE), pair.host.open(NUDGE)] == [bell(3), b""]


def test_a_doorbell_survives_one_that_a_signal_handler_sends_ahead_of_its_nudge(pair):
    pair.host.watch()
    pair.send(bell(1), meanwhile=[lambda: pair.send(bell(2))])
    assert pair.read_all() == [bell(2), bell(1)]
    pair.host.watch()
    assert pair.offer(bell(3), meanwhile=[pair.host.watch]) == b""


@pytest.fixture
def reactor():
    with closing(Reactor()) as reactor:
        yield reactor


@pytest.fixture
def listen(reactor, pair):
    """Gives the host's mailbox a real channel. Returns that, and the stub's socket."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with reactor.lock:
        channel = Channel(reactor, ours, Mock())

    def listen(on_datagram):
        with reactor.lock:
            channel.listen(pair.host, on_datagram, lambda: None)
            channel.send(bell(0))
        return channel, theirs

    yield listen
    with reactor.lock, theirs:
        channel.close()


def acknowledge(pair, datagram):
    pair.host.watch()
    assert pair.offer(datagram, meanwhile=[pair.host.watch]) == b""


def test_a_doorbell_acknowledged_just_before_an_interrupt_is_handled(reactor, pair, listen):
    def spin(poll, mailbox):
        assert mailbox is pair.host
        acknowledge(pair, bell(1))
        raise KeyboardInterrupt

    handled = Future()
    listen(handled.set_result)
    reactor._spinner.spin = spin
    with pytest.raises(KeyboardInterrupt):
        reactor.wait(Waiter())
    assert handled.result(60) == bell(1)


def test_a_dead_stubs_acknowledged_doorbell_comes_before_its_datagrams(reactor, pair, listen):
    channel, theirs = listen(pair.arrived.append)
    with reactor.lock:
        acknowledge(pair, bell(1))
        theirs.send(pair.offer(bell(2)))
        theirs.close()
        channel.drain()
    assert pair.arrived == [bell(1), bell(2)]
