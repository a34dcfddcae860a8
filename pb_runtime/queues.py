"""The standard library's `SimpleQueue`, from the module that gevent's patches leave alone.

gevent's own class cannot wake one real thread from another.
"""

from _queue import Empty, SimpleQueue

__all__ = ["Empty", "SimpleQueue"]
