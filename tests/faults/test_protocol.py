"""The host's side of the protocol, against a simulated stub that may die after any event.

No process and no socket: datagrams wait in two queues, and the test decides when each arrives.
"""

import struct
from collections import deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from core.cases import MIB
from faults.effort import effort
from pb_runtime import tensors
from pb_runtime.arena.arena import Arena
from pb_runtime.arena.block import Block
from pb_runtime.arena.segment import OFFSET_BITS, OFFSET_MASK
from pb_runtime.errors import ArenaFull, InferenceError, StubCrashed, restate
from pb_runtime.host.messenger import Messenger
from pb_runtime.host.session import Session
from pb_runtime.request import Request
from pb_runtime.wire import buffers, codec, doorbell
from pb_runtime.wire.codec import RequestData, Response
from pb_runtime.wire.mailbox import OUTBOX_AT
from pb_runtime.wire.structs import RECEIVED_AT, Doorbell

# Inside its message, in a block, and a fifth of the arena.
sizes = st.sampled_from([8, 20_000, MIB // 5])
choices = st.integers(0, 7)


def pick(options, choice):
    return list(options)[choice % len(options)]


def is_intact(tensor):
    """A tensor is named for the byte that fills it, so a block that is reused too early shows."""
    return bytes(tensor.buffer()) == bytes([int(tensor.name)]) * tensor.nbytes


class Peer:
    """What a stub does, one step at a time."""

    def __init__(self, arena, owner):
        self.inbox, self.outbox, self.releases = deque(), deque(), deque()
        self.inputs = {}  # of each request that it has not finished
        self.batches = []  # the token that leads each
        self.seen = set()  # request ids
        self.kept = []  # blocks and tensors
        self.calls = 0
        self._arena = arena
        self._position = OUTBOX_AT
        self.session = Session(
            Messenger(arena, arena.open_outbox(), self._hear, owner.offload), owner
        )
        self._segment = self.session.messenger.outbox

    def _hear(self, datagram, fd=-1):
        if fd < 0 and datagram[0] != doorbell.SEGMENT:
            self.inbox.append(datagram)

    def _resolve(self, handle, size):
        segments = {segment.id: segment for segment in (self._segment, *self._arena.segments)}
        releases = deque() if handle >> OFFSET_BITS == self._segment.id else self.releases
        return Block(segments[handle >> OFFSET_BITS], handle, size, releases)

    def read(self):
        kind, size, handle, _, _ = Doorbell.unpack(self.inbox.popleft())
        if not handle:
            return
        block, start = self._resolve(handle, size), handle & OFFSET_MASK
        message = block.segment.memory[start : start + size]
        if kind == doorbell.EXECUTE:
            block.returns = deque()  # a batch's block is not a loan
            requests = codec.decode_requests(message, self._resolve, RequestData)
            self.batches.append(requests[0].token)
            for request in requests:
                block.segment.memory[start + request.offset + RECEIVED_AT] = 1
                self.inputs[request.token] = request.inputs
                self.seen.add(request.request_id)
        elif kind == doorbell.RESPONSES:
            self.kept += codec.decode_responses(message, self._resolve)[0].outputs
        elif not isinstance(blocks := buffers.decode_buffers(message, self._resolve), Exception):
            for each in blocks:
                each.segment.memory[each.offset : each.offset + each.size] = bytes(each.size)
            self.kept += blocks

    def post(self, kind, message=b"", token=0):
        start, self._position = self._position, self._position + len(message)
        self._segment.memory[start : self._position] = message
        handle = self._segment.base + start if message else 0
        releases = [self.releases.popleft() for _ in range(len(self.releases))]
        bell = Doorbell.pack(kind, len(message), handle, token, 0)
        self.outbox.append(bell + struct.pack(f"<{len(releases)}Q", *releases))

    def tensors(self):
        held = [tensor for inputs in self.inputs.values() for tensor in inputs] + self.kept
        return [each for each in held if not isinstance(each, Block)]


class Protocol(RuleBasedStateMachine):
    model_name = "model"

    def __init__(self):
        super().__init__()
        self.arena = Arena(2 * MIB)
        self.arena.retry = lambda attempt: None  # blocks must return without a collection
        self.slow_jobs = []
        self.peer = Peer(self.arena, self)
        self.responses = {}  # of every request
        self.waiting = []
        self.callees = []
        self.marks = 0

    def batch_done(self, batch):
        assert not batch.running

    def infer(self, request):
        self.callees.append(request)

    def offload(self, slow, then):
        self.slow_jobs.append((slow, then))

    def _tensors(self, size):
        self.marks += 1
        data = bytes([self.marks]) * size
        try:
            return [tensors.from_bytes(self.arena, str(self.marks), "UINT8", (size,), data)]
        except ArenaFull:
            return []

    # The host's moves.

    @rule(batch=st.lists(sizes, min_size=1, max_size=3))
    def submit(self, batch):
        for size in batch:
            request = Request("model", self._tensors(size), request_id=str(len(self.responses)))
            request.sink = self.responses.setdefault(request, []).append
            self.waiting.append(request)
        self.peer.session.execute(self.waiting)
        self.waiting = []

    @precondition(lambda self: self.responses)
    @rule(choice=choices, action=st.sampled_from(["cancel", "pause", "forget"]))
    def meddle(self, choice, action):
        request = pick(self.responses, choice)
        if action == "forget":
            for response in self.responses[request]:
                response.outputs = []
        else:
            request.cancel() if action == "cancel" else request.pause(not request.paused)

    @precondition(lambda self: self.callees)
    @rule(choice=choices, size=sizes, last=st.booleans())
    def answer_a_call(self, choice, size, last):
        request = pick(self.callees, choice)
        request.respond(Response(self._tensors(size), last))
        if last:
            self.callees.remove(request)

    @precondition(lambda self: self.peer.outbox)
    @rule()
    def host_reads(self):
        self.peer.session.receive(self.peer.outbox.popleft())

    @precondition(lambda self: self.slow_jobs)
    @rule(choice=choices, has_room=st.booleans())
    def a_worker_finishes(self, choice, has_room):
        slow, then = self.slow_jobs.pop(choice % len(self.slow_jobs))
        try:
            outcome = slow() if has_room else ArenaFull("no room")
        except ArenaFull as error:
            outcome = restate(error)
        then(outcome)

    # The stub's moves.

    @precondition(lambda self: self.peer.inbox)
    @rule()
    def stub_reads(self):
        self.peer.read()

    @precondition(lambda self: self.peer.inputs)
    @rule(choice=choices, ending=st.sampled_from(["more", "last", "error", "dropped"]))
    def respond(self, choice, ending):
        peer = self.peer
        token = pick(peer.inputs, choice)
        response = Response(peer.inputs[token], ending != "more", token=token)
        if ending == "error":
            response.outputs, response.error = [], InferenceError("no")
        message = codec.encode_response(response, lambda tensor: False)
        del response
        if ending != "more":
            del peer.inputs[token]  # its releases ride on the doorbell that passes it on
        if ending == "dropped":
            peer.post(doorbell.DROPPED, token=token)
        else:
            peer.post(doorbell.RESPONSES, message)

    @precondition(lambda self: self.peer.batches)
    @rule()
    def return_from_execute(self):
        self.peer.post(doorbell.DONE, token=self.peer.batches.pop())

    @precondition(lambda self: self.peer.inputs)
    @rule(choice=choices, streams=st.booleans())
    def call(self, choice, streams):
        peer = self.peer
        parent = pick(peer.inputs, choice)
        peer.calls += 1
        call = RequestData("callee", peer.inputs[parent], (), peer.calls, parent)
        call.is_decoupled = streams
        peer.post(doorbell.INFER, codec.encode_request(call, lambda tensor: False))

    @rule(size=sizes)
    def allocate(self, size):
        self.peer.post(doorbell.ALLOCATE, buffers.encode_wanted([(size, buffers.ON_CPU)]), 1)

    @precondition(lambda self: self.peer.kept)
    @rule()
    def release(self):
        self.peer.kept.pop()
        self.peer.post(doorbell.RELEASE)

    @rule(heard=st.booleans())
    def die(self, heard=True):
        """Its last doorbells are read after its death, unless it is ended as corrupt."""
        dead = self.peer
        while heard and dead.outbox:
            self.host_reads()
        self.waiting += dead.session.end(StubCrashed("killed"))
        assert dead.seen.isdisjoint(request.request_id for request in self.waiting)
        assert all(request.done != (request in self.waiting) for request in self.responses)
        assert all(request.cancelled for request in self.callees)
        self.peer = Peer(self.arena, self)

    # What must hold.

    @invariant()
    def no_request_has_a_response_after_its_last(self):
        for request, responses in self.responses.items():
            lasts = [response.last for response in responses]
            assert not any(lasts[:-1]) and any(lasts) == request.done

    @invariant()
    def no_tensor_changes_while_it_is_held(self):
        held = self.peer.tensors() + [t for r in self.waiting + self.callees for t in r.inputs]
        held += [t for each in self.responses.values() for r in each for t in r.outputs]
        assert all(map(is_intact, held))

    def teardown(self):
        self.die()
        for request in self.waiting + self.callees:
            request.fail_cancelled()
        assert all(responses[-1].last for responses in self.responses.values())
        for responses in self.responses.values():
            responses.clear()
        self.responses.clear()
        self.slow_jobs.clear()
        assert self.arena.usage()["used"] == 0
        self.arena.close()


TestOneOutcomeEachAndEveryBlockReturned = Protocol.TestCase
Protocol.TestCase.settings = settings(effort(40), stateful_step_count=40)
