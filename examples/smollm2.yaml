apiVersion: modelserver.dev/v1alpha1
kind: ModelServer
metadata:
  name: smollm2
spec:
  model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: q8_0
