"""The gRPC face, on the event loop: libnghttp2 frames it, and the schema is tritonclient's."""
