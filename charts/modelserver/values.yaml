image:
  # Holds modelserver-operator, modelserver-serving and modelserver-serving-cuda.
  # `make images` tags them under localhost; `make push REGISTRY=...` puts them elsewhere.
  registry: localhost
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # For the operator. Models' pods take theirs from modelDefaults, since Secrets belong to a namespace.
  pullSecrets: []

hub:
  # A mirror to use in place of https://huggingface.co.
  endpoint: ""

# Defaults for every model's spec.pod, such as nodeSelector, tolerations or imagePullSecrets.
modelDefaults: {}

operator:
  resources:
    requests:
      cpu: 50m
      memory: 96Mi
    limits:
      memory: 512Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}
