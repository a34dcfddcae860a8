"""Stands in for the real module in a worker that a model has started; see pb_bootstrap.py."""

import pb_bootstrap

pb_bootstrap.replace_shim(__name__)
