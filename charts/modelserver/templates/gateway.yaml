{{- define "modelserver.rules.gateway" -}}
- {apiGroups: [modelserver.dev], resources: [modelservers], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
{{- end }}
{{- define "modelserver.rules.gatewayHome" -}}
- {apiGroups: [""], resources: [secrets], resourceNames: [modelserver-peer-secret], verbs: [get]}
{{- end }}
{{- with .Values.gateway }}
{{- if .enabled }}
{{- $gateway := list $ "gateway" }}
{{- $settings := pick . "namespaces" "holdSeconds" "maxHeld" "drainSeconds" }}
{{- $_ := set $settings "watchNamespaces" $.Values.watchNamespaces }}
{{- $_ := set $settings "namespace" $.Release.Namespace }}
{{- if .keysSecret }}{{ $_ := set $settings "keysFolder" "/etc/modelserver/keys" }}{{ end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: modelserver-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "modelserver.labels" $gateway | nindent 4 }}
{{- include "modelserver.grant" (list $ "gateway" "modelserver-gateway" (include "modelserver.rules.gateway" $) $.Values.watchNamespaces) }}
{{- include "modelserver.grant" (list $ "gateway" "modelserver-gateway-home" (include "modelserver.rules.gatewayHome" $) (list $.Release.Namespace)) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: modelserver-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "modelserver.labels" $gateway | nindent 4 }}
spec:
  replicas: {{ .replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "modelserver.selector" $gateway | nindent 6 }}
  template:
    metadata: {{- include "modelserver.podMetadata" $gateway | nindent 6 }}
    spec:
      {{- include "modelserver.pod" $gateway | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .drainSeconds 10 }}
      containers:
        - ports: [{name: http, containerPort: 8000}, {name: control, containerPort: 8081}]
          {{- include "modelserver.container" (append $gateway $settings) | nindent 10 }}
          volumeMounts:
            {{- if .keysSecret }}
            - {name: keys, mountPath: {{ $settings.keysFolder }}, readOnly: true}
            {{- end }}
            - {name: uploads, mountPath: /tmp}
      volumes:
        {{- with .keysSecret }}
        # Optional, so that a Secret that comes late is picked up. Until then nobody is admitted.
        - {name: keys, secret: {secretName: {{ quote . }}, optional: true}}
        {{- end }}
        - {name: uploads, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: modelserver-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "modelserver.labels" $gateway | nindent 4 }}
  annotations: {{ toJson .service.annotations }}
spec:
  type: {{ .service.type }}
  selector: {{- include "modelserver.selector" $gateway | nindent 4 }}
  ports: [{name: http, port: 80, targetPort: http}]
{{- if gt (int .replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: modelserver-gateway
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "modelserver.labels" $gateway | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "modelserver.selector" $gateway | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
