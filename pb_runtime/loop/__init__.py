"""Waiting: who reads the stubs, event loops, timers, and the threads for slow work."""
