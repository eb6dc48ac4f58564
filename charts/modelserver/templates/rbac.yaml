apiVersion: v1
kind: ServiceAccount
metadata:
  name: modelserver-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelserver.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: modelserver-operator
  labels: {{- include "modelserver.labels" . | nindent 4 }}
rules:
  - apiGroups: [modelserver.dev]
    resources: [modelservers]
    verbs: [get, list, watch]
  - apiGroups: [modelserver.dev]
    resources: [modelservers/status]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, create, patch]
  - apiGroups: [apps]
    resources: [deployments/scale]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [controllerrevisions]
    verbs: [list, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: modelserver-operator
  labels: {{- include "modelserver.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: modelserver-operator
subjects:
  - kind: ServiceAccount
    name: modelserver-operator
    namespace: {{ .Release.Namespace | quote }}
---
# Creating a ModelServer is as powerful as creating a Pod, so only those who may do that get this role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: modelserver-edit
  labels:
    {{- include "modelserver.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [modelserver.dev]
    resources: [modelservers, modelservers/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
