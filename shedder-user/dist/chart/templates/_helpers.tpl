{{- define "shedder.labels" -}}
app.kubernetes.io/name: shedder
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "shedder.metadata" -}}
name: {{ .Release.Name }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "shedder.labels" . | nindent 2 }}
{{- end }}

{{- define "shedder.config" -}}
trust-dscp = {{ index .Values "trust-dscp" | toJson }}
exempt = {{ .Values.exempt | toJson }}
{{ .Values.config }}
{{- end }}
