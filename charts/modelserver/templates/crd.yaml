{{- /* A template rather than a file in crds/, which `helm upgrade` would never touch. */ -}}
{{ .Files.Get "generated/crd.yaml" }}
