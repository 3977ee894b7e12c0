{{- if .Values.disruptionBudget.enabled }}
{{- $kinds := list }}
{{- /* Followers are never ready, so a budget would forbid evicting the leader for good. */}}
{{- if not .Values.picker.leaderElection }}{{ $kinds = append $kinds "picker" }}{{ end }}
{{- if not .Values.pool.selector }}{{ $kinds = append $kinds "backend" }}{{ end }}
{{- range $kinds }}
{{- $labels := include (printf "tokenway.%sLabels" .) $ }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tokenway.name" $ }}-{{ . }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
{{- end }}
