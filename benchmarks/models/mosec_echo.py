"""The batched echo, as a Mosec server. It gets the JSON library that our own server uses."""

import mosec
import numpy as np
import orjson


class Echo(mosec.Worker):
    def deserialize(self, data):
        return np.array(orjson.loads(data)["IN"], np.float32)

    def forward(self, arrays):
        return arrays

    def serialize(self, array):
        return orjson.dumps({"OUT": array.tolist()})


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Echo, max_batch_size=32, max_wait_time=1)  # the shortest wait it has
    server.run()
