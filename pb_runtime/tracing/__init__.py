"""Following sampled requests through models, ensemble steps and BLS calls.

A request only collects plain data in its `Trace`. Once it has ended, the `writer`'s thread hands
that to a destination: `spans` for OpenTelemetry, or `files` for Triton's own format. So no library,
file or collector is ever touched under the lock, and a slow one costs a request nothing.
"""
