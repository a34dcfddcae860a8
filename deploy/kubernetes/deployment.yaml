# Set the image and the models' claim, then: kubectl apply -f deploy/kubernetes
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pb-runtime
  labels:
    app.kubernetes.io/name: pb-runtime
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: pb-runtime
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pb-runtime
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      # The pod's own first process then reaps whatever a model's crash orphans.
      shareProcessNamespace: true
      # This covers the preStop pause and --exit-timeout-secs.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: registry.example.com/pb-runtime:0.1.0 # built from deploy/Dockerfile
          args:
            - --model-repository=/models # or a bucket's URL, with no models volume
            - --strict-readiness=false # the pod stays in service while one model restarts
            - --exit-timeout-secs=30
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
          # The server listens once its models have loaded. This gives them ten minutes.
          startupProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Requests keep coming until every node has heard that the pod is going.
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "1", memory: 4Gi }
            limits: { memory: 4Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # Replicas on several nodes need a claim that is ReadOnlyMany or ReadWriteMany.
        - name: models
          persistentVolumeClaim: { claimName: models, readOnly: true }
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
