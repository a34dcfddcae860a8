# From the root of a clone:
#
#   docker build -f deploy/Dockerfile -t pb-runtime .
#   docker run --init -p 8000-8002:8000-8002 -v "$PWD/models:/models:ro" pb-runtime

ARG PYTHON=3.12
FROM python:${PYTHON}-slim

# Add torch for the pytorch backend. It is left out because it takes several gigabytes.
ARG EXTRAS=server,onnx,trees,s3,gcs,azure,uv

COPY pyproject.toml README.md LICENSE /src/
COPY pb_runtime /src/pb_runtime
COPY stub /src/stub
RUN pip install --no-cache-dir "/src[${EXTRAS}]"

# /cache holds models' environments and buckets' files. Any user id may write there.
RUN mkdir /models && mkdir -m 1777 /cache
ENV XDG_CACHE_HOME=/cache HOME=/tmp

# This is `nobody`, as a number so that Kubernetes can tell that it is not root.
USER 65534:65534

# HTTP, gRPC and metrics.
EXPOSE 8000 8001 8002

# Without strict readiness, one model's restart does not take the others out of service.
ENTRYPOINT ["pb-runtime", "serve", "--strict-readiness=false", \
            "--http-address=0.0.0.0", "--grpc-address=0.0.0.0", "--metrics-address=0.0.0.0"]
CMD ["--model-repository=/models"]
