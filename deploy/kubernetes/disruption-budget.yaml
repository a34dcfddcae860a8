# When nodes are drained, the replicas move one at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pb-runtime
  labels:
    app.kubernetes.io/name: pb-runtime
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: pb-runtime
