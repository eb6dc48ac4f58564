apiVersion: modelserver.dev/v1alpha1
kind: ModelServer
metadata:
  name: autoscaled
spec:
  model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: q8_0
  aliases: [small]
  storage:
    size: 1Gi
  autoscaling:
    minReplicas: 0
    maxReplicas: 4
    targetConcurrency: 8
