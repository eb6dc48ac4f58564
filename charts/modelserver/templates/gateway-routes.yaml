{{- $gateway := list . "gateway" }}
{{- if dig "gateway" "enabled" false .Values.AsMap }}
{{- with .Values.gateway.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: modelserver-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "modelserver.labels" $gateway | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls: {{ toJson .tls }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: modelserver-gateway, port: {name: http}}}}
{{- end }}
{{- end }}
{{- with .Values.gateway.httpRoute }}
{{- if .enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: modelserver-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "modelserver.labels" $gateway | nindent 4 }}
spec:
  parentRefs: {{ .parentRefs | default "" | required "gateway.httpRoute.parentRefs must name a Gateway" | toJson }}
  hostnames: {{ toJson .hostnames }}
  rules:
    - backendRefs: [{name: modelserver-gateway, port: 80}]
      # Zero turns off a timeout that would cut long answers.
      timeouts: {request: 0s}
{{- end }}
{{- end }}
{{- end }}
