{{- with .Values.monitoring }}
{{- $labels := merge (include "modelserver.labels" (list $ "operator") | fromYaml) .labels }}
{{- if .podMonitors }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: modelserver-models
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {{ toJson (ternary (dict "any" true) (dict "matchNames" $.Values.watchNamespaces) (empty $.Values.watchNamespaces)) }}
  selector: {matchExpressions: [{key: modelserver.dev/name, operator: Exists}]}
  podMetricsEndpoints: [{port: http}]
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: modelserver-system
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchExpressions: [{key: app.kubernetes.io/name, operator: In, values: [modelserver-operator, modelserver-gateway]}]
  podMetricsEndpoints: [{port: control}]
{{- end }}
{{- if .alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: modelserver
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec: {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: modelserver-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson (merge (dict "grafana_dashboard" "1") $labels) }}
data:
  modelserver.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
