{{/* Each takes a list of the root context and `operator` or `gateway`. */}}
{{- define "modelserver.selector" -}}
app.kubernetes.io/name: modelserver-{{ index . 1 }}
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
{{- end }}

{{- define "modelserver.labels" -}}
{{ include "modelserver.selector" . }}
app.kubernetes.io/version: {{ (index . 0).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (index . 0).Release.Service }}
{{- end }}

{{/* Takes a list of the root context and an image's short name. */}}
{{- define "modelserver.image" -}}
{{- $root := index . 0 -}}
{{ $root.Values.image.registry }}/modelserver-{{ index . 1 }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}
