# Set the image, then: kubectl apply -f deploy/kserve/serving-runtime.yaml
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: pb-runtime
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8002"
  # A service gets this runtime only by naming it, so those that use Triton stay as they are.
  supportedModelFormats:
    - { name: triton, version: "2", autoSelect: false }
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: registry.example.com/pb-runtime:0.1.0 # built from deploy/Dockerfile
      args:
        - --model-repository=/mnt/models # where KServe puts the storageUri
        - --http-port=8080
        - --grpc-port=9000
        - --strict-readiness=false # the pod stays in service while one model restarts
      # KServe's own probe waits for the port, which opens once the models have loaded.
      resources:
        requests: { cpu: "1", memory: 4Gi }
        limits: { cpu: "2", memory: 4Gi }
      securityContext:
        allowPrivilegeEscalation: false
        runAsNonRoot: true
        capabilities:
          drop: [ALL]
        seccompProfile:
          type: RuntimeDefault
