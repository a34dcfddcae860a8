"""How a model comes to be, is replaced and goes: catalog, loader, poller and warm-up."""
