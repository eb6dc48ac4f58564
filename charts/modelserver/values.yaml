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

# For every model's downloads.
download:
  # Such as http://proxy.example.com:3128. All who may read a model's pod can see it.
  proxy: ""
  # Hosts to reach directly, separated by commas.
  noProxy: .svc,.cluster.local
  # PEM certificates to trust besides the public ones: --set-file download.caBundle=ca.pem
  caBundle: ""

# Keeps weights on the node, for models without spec.storage. Their namespaces need the `privileged` Pod Security level.
nodeCache:
  enabled: false
  path: /var/lib/modelserver

# Defaults for every model's spec.pod, such as nodeSelector or tolerations, and a storageClassName for spec.storage.
modelDefaults: {}

# Serve only the ModelServers in these namespaces, with Roles in place of ClusterRoles. Default: the whole cluster.
watchNamespaces: []

operator:
  # One works, and the others wait for its lease.
  replicas: 2
  # Models that get new pods at a time, when the operator or these values change.
  concurrentUpgrades: 3
  resources:
    requests:
      cpu: 50m
      memory: 96Mi
    limits:
      memory: 512Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}
