# An example. The storageUri names a model repository, which has one folder for each model.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: my-models
spec:
  predictor:
    model:
      runtime: pb-runtime
      modelFormat: { name: triton, version: "2" }
      protocolVersion: v2
      storageUri: pvc://models/
