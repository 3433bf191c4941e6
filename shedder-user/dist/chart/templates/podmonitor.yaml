{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "shedder.metadata" . | nindent 2 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "shedder.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      honorLabels: true
      # As the dashboard and the alerts expect them.
      relabelings:
        - { targetLabel: job, replacement: shedder }
        - { sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance }
{{- end }}
