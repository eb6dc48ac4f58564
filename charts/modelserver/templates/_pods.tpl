{{/* The architectures of the images, as JSON. */}}
{{- define "modelserver.architectures" -}}
{{ .Values.image.architectures | default (list "amd64") | toJson }}
{{- end }}

{{/* The variable that turns tracing on, as a JSON list, unless the given variables have it. Takes a list of the root
context and those variables, and gives them too. */}}
{{- define "modelserver.withTracing" -}}
{{- $variables := index . 1 | default list -}}
{{- $endpoint := dig "tracing" "endpoint" "" (index . 0).Values.AsMap -}}
{{- range $variables }}{{ if eq .name "OTEL_EXPORTER_OTLP_ENDPOINT" }}{{ $endpoint = "" }}{{ end }}{{ end -}}
{{- if $endpoint }}{{ $variables = append $variables (dict "name" "OTEL_EXPORTER_OTLP_ENDPOINT" "value" $endpoint) }}{{ end -}}
{{ toJson $variables }}
{{- end }}

{{/* The metadata of the operator's or the gateway's pods. Takes a list of the root context and the component's name. */}}
{{- define "modelserver.podMetadata" -}}
{{- $values := index (index . 0).Values (index . 1) -}}
{{- $annotations := deepCopy ($values.podAnnotations | default dict) -}}
{{- if eq (index . 1) "gateway" -}}
{{- $annotations = merge $annotations (dict "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes" "uploads") -}}
{{- end -}}
labels: {{ merge (include "modelserver.labels" . | fromYaml) ($values.podLabels | default dict) | toJson }}
annotations: {{ toJson $annotations }}
{{- end }}

{{/* What the operator's and the gateway's pods share. Takes a list of the root context and the component's name. */}}
{{- define "modelserver.pod" -}}
{{- $root := index . 0 -}}
{{- $values := index $root.Values (index . 1) -}}
{{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (include "modelserver.selector" . | fromYaml)) -}}
{{- $antiAffinity := dict "preferredDuringSchedulingIgnoredDuringExecution" (list (dict "weight" 100 "podAffinityTerm" $term)) -}}
{{- $affinity := merge (deepCopy $values.affinity) (dict "podAntiAffinity" $antiAffinity) -}}
{{- /* A node needs to match only one of the terms, so each of them gets the platform. */ -}}
{{- $platform := list
  (dict "key" "kubernetes.io/os" "operator" "In" "values" (list "linux"))
  (dict "key" "kubernetes.io/arch" "operator" "In" "values" (include "modelserver.architectures" $root | fromJsonArray))
-}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" (list dict) $affinity -}}
{{- range $terms }}{{ $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $platform) }}{{ end -}}
{{- $affinity = mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) -}}
serviceAccountName: modelserver-{{ index . 1 }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson $root.Values.image.pullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
affinity: {{ toJson $affinity }}
topologySpreadConstraints: {{ $values.topologySpreadConstraints | default list | toJson }}
{{- with $values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* What their containers share. Takes a list of the root context, the component's name and its settings. */}}
{{- define "modelserver.container" -}}
{{- $root := index . 0 -}}
name: {{ index . 1 }}
image: {{ include "modelserver.image" (list $root "operator") | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
args: [{{ index . 1 }}]
env:
  - name: MODELSERVER_{{ index . 1 | upper }}_SETTINGS
    # $$ keeps Kubernetes from expanding a $(NAME).
    value: {{ index . 2 | toJson | replace "$" "$$" | quote }}
  - name: MODELSERVER_LOG_FORMAT
    {{- /* The default is repeated here, since `helm upgrade --reuse-values` leaves out newer values. */}}
    value: {{ $root.Values.logFormat | default "text" | quote }}
  {{- $variables := (index $root.Values (index . 1)).env }}
  {{- if eq (index . 1) "gateway" }}
  {{- $variables = include "modelserver.withTracing" (list $root $variables) | fromJsonArray }}
  {{- end }}
  {{- range $variables }}
  - {{ toJson . }}
  {{- end }}
resources: {{ toJson (index $root.Values (index . 1)).resources }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
startupProbe:
  httpGet: {path: /livez, port: control}
  periodSeconds: 1
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /livez, port: control}
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: control}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}
