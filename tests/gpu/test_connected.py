"""Device tensors between a connected process and the host's models."""

import numpy as np

import pb_runtime
from pb_runtime import Runtime

X = np.arange(12, dtype=np.float32)


def test_a_connection_sends_and_gets_device_tensors(device, xp, tmp_path):
    with (
        Runtime(device.write(tmp_path, "gpu"), listen=tmp_path / "s") as host,
        pb_runtime.connect(tmp_path / "s") as connection,
    ):
        shared = connection.empty(X.shape, X.dtype, device=0)
        xp.put(xp.wrap(shared), X)
        results = [connection.infer("gpu", {"X": x})["Y"] for x in (shared, xp.array(X))]
        assert [device.get(y).tolist() for y in results] == [(X + 1).tolist()] * 2
        assert device.get(shared).tolist() == X.tolist()
        del shared, results
        device.wait_until_empty(host, "gpu")
