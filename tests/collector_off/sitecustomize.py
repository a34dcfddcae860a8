"""With this folder on PYTHONPATH, Python starts with its cyclic garbage collector off."""

import gc

gc.disable()
