{{- /* Istio sends plain text to an address that no Service has, which a STRICT peer refuses. */ -}}
{{- if dig "istio" "enabled" false .Values.AsMap }}
{{- if dig "gateway" "enabled" false .Values.AsMap }}
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  name: modelserver-gateway
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelserver.labels" (list . "gateway") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "modelserver.selector" (list . "gateway") | nindent 6 }}
  # For the control port and the wake ports, which are too many to list.
  mtls: {mode: PERMISSIVE}
  portLevelMtls:
    "8000": {mode: STRICT}
{{- end }}
{{- range .Values.istio.modelNamespaces | default (dig "gateway" "namespaces" list .Values.AsMap) }}
---
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  name: modelserver-models
  namespace: {{ quote . }}
  labels: {{- include "modelserver.labels" (list $ "operator") | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/managed-by: modelserver}
  portLevelMtls:
    "8000": {mode: PERMISSIVE}
{{- end }}
{{- end }}
