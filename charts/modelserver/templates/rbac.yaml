{{- define "modelserver.rules.models" -}}
- {apiGroups: [modelserver.dev], resources: [modelservers], verbs: [get, list, watch]}
- {apiGroups: [modelserver.dev], resources: [modelservers/status], verbs: [patch]}
{{- /* OpenShift lets only those who may update an owner's finalizers make its deletion wait for a child. */}}
- {apiGroups: [modelserver.dev], resources: [modelservers/finalizers], verbs: [update]}
- {apiGroups: [""], resources: [pods/finalizers], verbs: [update]}
- {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [apps], resources: [replicasets], verbs: [list, watch]}
- {apiGroups: [apps], resources: [controllerrevisions], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list, watch]}
- {apiGroups: [inference.networking.k8s.io], resources: [inferencepools], verbs: [get, create, patch, delete]}
- {apiGroups: [""], resources: [limitranges, resourcequotas], verbs: [list, watch]}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
- {apiGroups: [""], resources: [events], verbs: [list, create]}
{{- /* The operator deletes neither kind, but OpenShift asks for that right of whoever changes an object's owner. */}}
- {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, create, patch, delete]}
{{- if not .Values.watchNamespaces }}
- {apiGroups: [""], resources: [nodes], verbs: [get]}
{{- end }}
{{- end }}
{{- define "modelserver.rules.home" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [modelserver-operator], verbs: [get, update]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], resourceNames: [modelserver-peer-secret], verbs: [get]}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: modelserver-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelserver.labels" (list . "operator") | nindent 4 }}
{{- include "modelserver.grant" (list . "operator" "modelserver-operator" (include "modelserver.rules.models" .) .Values.watchNamespaces) }}
{{- include "modelserver.grant" (list . "operator" "modelserver-operator-home" (include "modelserver.rules.home" .) (list .Release.Namespace)) }}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
---
# Creating a ModelServer is as powerful as creating a Pod, so only those who may do that get this role.
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ ternary "ClusterRole" "Role" (empty $namespace) }}
metadata:
  name: modelserver-edit
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "modelserver.labels" (list $ "operator") | nindent 4 }}
    {{- if not $namespace }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    {{- end }}
rules:
  - apiGroups: [modelserver.dev]
    resources: [modelservers, modelservers/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
