{{- if .Values.metrics.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "tokenway.name" . }}
  labels: {{- merge (dict) .Values.metrics.serviceMonitor.labels (include "tokenway.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tokenway.name" . }}-dashboard
  labels: {{- include "tokenway.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  tokenway.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
