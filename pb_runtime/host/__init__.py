"""One stub's life, seen from the host: its process and supervision, its session and loans.

All state in this package and in those above it is guarded by `Reactor.lock`.
A function takes that lock itself only where its docstring says that it blocks.
"""
