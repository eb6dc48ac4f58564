image:
  # Holds modelserver-operator, modelserver-serving and modelserver-serving-cuda.
  # `make images` tags them under localhost; `make push REGISTRY=...` puts them elsewhere.
  registry: localhost
  # Default: the chart's appVersion.
  tag: ""
  # Those that the images exist for. Pods keep off all other nodes. The CUDA image is for amd64 alone.
  architectures: [amd64]
  pullPolicy: IfNotPresent
  # For the operator and the gateway. Models' pods take theirs from modelDefaults, since Secrets belong to a namespace.
  pullSecrets: []

crds:
  # Turn this off if the CRD comes from elsewhere, such as an earlier release under another name.
  enabled: true

# Whether the cluster chooses each pod's user and group, as OpenShift does: auto, true or false.
openshift: auto

# The log format of the operator and the gateway: text or json.
logFormat: text

tracing:
  # An OTLP/HTTP receiver for the gateway's and the models' traces, such as http://collector.monitoring:4318.
  # Other OTEL_* variables go in gateway.env and modelDefaults.env.
  endpoint: ""

hub:
  # A mirror to use in place of https://huggingface.co.
  endpoint: ""

# For every model's downloads.
download:
  # Such as http://proxy.example.com:3128. All who may read a model's pod can see it.
  proxy: ""
  # Hosts to reach directly, separated by commas. The addresses are where clouds give pods their credentials.
  noProxy: .svc,.cluster.local,169.254.169.254,169.254.170.2,169.254.170.23,metadata.google.internal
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
  # One wins the leader election, and the others stand by.
  replicas: 2
  # How many models get new pods at the same time, when the operator or these values change.
  concurrentUpgrades: 3
  resources:
    requests:
      cpu: 50m
      memory: 96Mi
    limits:
      memory: 1Gi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  env: []

gateway:
  enabled: true
  replicas: 2
  # Only these namespaces' models are offered. A bare model name is looked up in the first.
  namespaces: [default]
  # A Secret in the release's namespace, with one key in each entry. Default: no key is needed.
  keysSecret: ""
  # How long a request waits for a replica, and how many may wait for one model in one gateway pod.
  holdSeconds: 120
  maxHeld: 256
  # How long a stopping gateway pod may take to finish its responses.
  drainSeconds: 110
  service:
    type: ClusterIP
    annotations: {}
  ingress:
    enabled: false
    className: ""
    host: ""
    annotations: {}
    tls: []
  httpRoute:
    enabled: false
    parentRefs: []
    hostnames: []
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
    limits:
      memory: 768Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  env: []

networkPolicy:
  enabled: false
  # Peers, as in a NetworkPolicy, that may call the gateway. Default: all.
  gatewayClients: []
  # In these namespaces, models' pods admit only their own namespace, the gateway, the operator and modelClients.
  modelNamespaces: []
  # Peers that may call, and wake, every model. If either list is set, a model outside modelNamespaces can be woken
  # through its own Service only by these and from modelNamespaces.
  modelClients: []
  # Peers that may read the metrics, such as Prometheus.
  monitoringClients: []

istio:
  # PeerAuthentications that let the gateway and the operator call pods by address under STRICT mutual TLS.
  enabled: false
  # The namespaces with models. Default: gateway.namespaces.
  modelNamespaces: []

monitoring:
  # These two need the Prometheus Operator.
  podMonitors: false
  alerts: false
  # A ConfigMap, labelled for Grafana's sidecar.
  dashboard: false
  # Labels for all three, such as the `release` label that your Prometheus selects.
  labels: {}
