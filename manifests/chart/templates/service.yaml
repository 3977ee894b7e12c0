{{- $standalone := eq .Values.mode "standalone" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenway.name" . }}{{ if not $standalone }}-picker{{ end }}
  labels: {{- include "tokenway.pickerLabels" . | nindent 4 }}
  {{- if and $standalone .Values.envoy.service.annotations }}
  annotations: {{- toYaml .Values.envoy.service.annotations | nindent 4 }}
  {{- end }}
spec:
  selector: {{- include "tokenway.pickerLabels" . | nindent 4 }}
  {{- if $standalone }}
  type: {{ .Values.envoy.service.type }}
  ports:
    - {name: {{ if .Values.envoy.tlsSecret }}https{{ else }}http{{ end }}, port: {{ .Values.envoy.service.port }}, targetPort: 8080}
  {{- else }}
  ports:
    - {name: grpc-ext-proc, port: 9002, appProtocol: http2}
  {{- end }}
{{- if .Values.envoy.failOpen }}
---
# Headless, so that Envoy sees each ready pod and balances requests, not connections.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenway.name" . }}-pods
  labels: {{- include "tokenway.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "tokenway.poolLabels" . | nindent 4 }}
  ports:
    {{- range .Values.pool.ports }}
    - {name: http-{{ . }}, port: {{ . }}}
    {{- end }}
{{- end }}
