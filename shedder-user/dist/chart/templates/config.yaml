apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "shedder.metadata" . | nindent 2 }}
data:
  shedder.toml: {{ include "shedder.config" . | toJson }}
