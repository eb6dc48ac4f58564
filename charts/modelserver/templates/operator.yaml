{{- /* Newer values have defaults here too, since `helm upgrade --reuse-values` leaves them out. */ -}}
{{- $modelDefaults := omit .Values.modelDefaults "storageClassName" | deepCopy -}}
{{- with include "modelserver.withTracing" (list . $modelDefaults.env) | fromJsonArray }}{{ $_ := set $modelDefaults "env" . }}{{ end -}}
{{- if dig "istio" "enabled" false .Values.AsMap -}}
{{- /* Only a native sidecar is running by the time an init container downloads. */ -}}
{{- $modelDefaults = merge $modelDefaults (dict "annotations" (dict "sidecar.istio.io/nativeSidecar" "true")) -}}
{{- end -}}
{{- $hasGateway := dig "gateway" "enabled" false .Values.AsMap -}}
{{- $openshift := dig "openshift" "auto" .Values.AsMap -}}
{{- $settings := dict
  "servingImage" (include "modelserver.image" (list . "serving"))
  "servingCudaImage" (include "modelserver.image" (list . "serving-cuda"))
  "pullPolicy" .Values.image.pullPolicy
  "hubEndpoint" .Values.hub.endpoint
  "proxy" .Values.download.proxy
  "noProxy" (ternary .Values.download.noProxy "" (not (empty .Values.download.proxy)))
  "caBundle" .Values.download.caBundle
  "nodeCachePath" (ternary (trimSuffix "/" .Values.nodeCache.path) "" .Values.nodeCache.enabled)
  "storageClassName" .Values.modelDefaults.storageClassName
  "modelDefaults" $modelDefaults
  "architectures" (include "modelserver.architectures" . | fromJsonArray)
  "isOpenshift" (ternary $openshift nil (kindIs "bool" $openshift))
  "hasGateway" $hasGateway
  "waitsForGateway" (and $hasGateway (gt (int (dig "gateway" "replicas" 0 .Values.AsMap)) 0))
  "namespace" .Release.Namespace
  "watchNamespaces" .Values.watchNamespaces
  "wakePorts" (include "modelserver.wakePorts" . | fromJson)
  "concurrentUpgrades" (dig "concurrentUpgrades" 3 .Values.operator)
-}}
{{- $operator := list . "operator" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: modelserver-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelserver.labels" $operator | nindent 4 }}
spec:
  replicas: {{ dig "replicas" 2 .Values.operator }}
  # In a rolling update, leadership could pass from a new operator to an old one, which would roll the models back.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "modelserver.selector" $operator | nindent 6 }}
  template:
    metadata: {{- include "modelserver.podMetadata" $operator | nindent 6 }}
    spec:
      {{- include "modelserver.pod" $operator | nindent 6 }}
      containers:
        - ports: [{name: control, containerPort: 8080}]
          {{- include "modelserver.container" (append $operator $settings) | nindent 10 }}
