"""The messages of Triton's gRPC service, under the name that tritonclient gives their module."""

from pb_runtime.repository.protos import service_messages

service_pb2 = service_messages()
