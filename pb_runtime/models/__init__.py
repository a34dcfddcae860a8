"""A loaded model, on the way of its requests: router, contract, statistics and instances."""
