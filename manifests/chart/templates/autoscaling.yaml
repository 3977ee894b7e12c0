{{- $scaling := .Values.autoscaling }}
{{- $name := printf "%s-backend" (include "tokenway.name" .) }}
{{- if and (ne $scaling.kind "none") (or .Values.pool.selector (not (kindIs "invalid" .Values.backend.replicas))) }}
{{- fail "autoscaling needs the chart's own backend, with backend.replicas=null" }}
{{- end }}
{{- if eq $scaling.kind "hpa" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "tokenway.backendLabels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: tokenway_backlog_seconds
          selector:
            matchLabels: {job: {{ include "tokenway.name" . }}-metrics}
        target: {type: AverageValue, averageValue: {{ quote $scaling.backlogSecondsPerPod }}}
{{- else if eq $scaling.kind "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "tokenway.backendLabels" . | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaling.kind=keda needs autoscaling.prometheusUrl" $scaling.prometheusUrl | quote }}
        {{- /* Pickers that share their books each report the whole pool's work. */}}
        query: {{ if include "tokenway.stateSecret" . }}max{{ else }}sum{{ end }}(avg_over_time(tokenway_backlog_seconds{namespace="{{ .Release.Namespace }}",job="{{ include "tokenway.name" . }}-metrics"}[1m]))
        threshold: {{ quote $scaling.backlogSecondsPerPod }}
{{- end }}
