apiVersion: v1
kind: Service
metadata:
  name: pb-runtime
  labels:
    app.kubernetes.io/name: pb-runtime
spec:
  selector:
    app.kubernetes.io/name: pb-runtime
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    - { name: metrics, port: 8002, targetPort: metrics }
