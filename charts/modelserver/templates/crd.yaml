{{- /* A template rather than a file in crds/, which `helm upgrade` would never touch. */ -}}
{{- if dig "crds" "enabled" true .Values.AsMap }}
{{ .Files.Get "generated/crd.yaml" }}
{{- end }}
