{{- $name := include "tokenway.name" . }}
{{- if include "tokenway.usesInferencePool" . }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ $name }}
  labels: {{- include "tokenway.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tokenway.poolLabels" . | nindent 6 }}
  targetPorts:
    {{- range .Values.pool.ports }}
    - number: {{ . }}
    {{- end }}
  endpointPickerRef:
    name: {{ $name }}-picker
    port: {number: 9002}
    failureMode: {{ .Values.gateway.failureMode }}
{{- end }}
{{- range .Values.pool.objectives }}
---
apiVersion: {{ $.Values.pool.objectivesGroup }}/v1alpha2
kind: InferenceObjective
metadata:
  name: {{ quote .name }}
  labels: {{- include "tokenway.labels" $ | nindent 4 }}
spec:
  priority: {{ int .priority }}
  poolRef: {group: inference.networking.k8s.io, kind: InferencePool, name: {{ $name }}}
{{- end }}
