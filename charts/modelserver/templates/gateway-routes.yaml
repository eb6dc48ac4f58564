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
  {{- /* With the API server's defaults spelt out, which Argo CD would otherwise show as a difference forever. */}}
  parentRefs:
    {{- range .parentRefs | default "" | required "gateway.httpRoute.parentRefs must name a Gateway" }}
    - {{ merge (deepCopy .) (dict "group" "gateway.networking.k8s.io" "kind" "Gateway") | toJson }}
    {{- end }}
  hostnames: {{ toJson .hostnames }}
  rules:
    - matches: [{path: {type: PathPrefix, value: /}}]
      backendRefs: [{group: "", kind: Service, name: modelserver-gateway, port: 80, weight: 1}]
      # Zero turns off a timeout that would cut long answers.
      timeouts: {request: 0s}
{{- end }}
{{- end }}
{{- end }}
