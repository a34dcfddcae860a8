"""One runtime for many processes.

A connected process is to the host what a stub is while it makes BLS calls: it has a doorbell, an
outbox and a ledger, and a `Session` checks all that it says.

    in the host         listener.py  admits processes on the socket of `socket_file.py`
                        client.py    is one of them, and `services.py` answers its questions
    in that process     remote.py    stands in for the engine, and `remote_arena.py` for the arena
                        uplink.py    carries its calls, and `channel.py` its doorbells

The host cannot kill a client as it does a stub, and a client's arrays outlive its socket. So each
client also gets a *tether*: the write end of a pipe, which closes when its last array has gone or
when it dies. Only then do its loans end.
"""
