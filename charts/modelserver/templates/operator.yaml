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
  "modelDefaults" (omit .Values.modelDefaults "storageClassName")
-}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: modelserver-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelserver.labels" . | nindent 4 }}
spec:
  replicas: 1
  # The old operator is told to stop before the new one starts, so that they do not undo each other's work.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "modelserver.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "modelserver.labels" . | nindent 8 }}
    spec:
      serviceAccountName: modelserver-operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      affinity: {{ toJson .Values.operator.affinity }}
      containers:
        - name: operator
          image: {{ include "modelserver.image" (list . "operator") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [operator]
          env:
            - name: MODELSERVER_OPERATOR_SETTINGS
              # Kubernetes would expand a $(NAME) here, and $$ is how it is told not to.
              value: {{ toJson $settings | replace "$" "$$" | quote }}
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          startupProbe:
            httpGet: {path: /livez, port: 8080}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /livez, port: 8080}
            timeoutSeconds: 5
