{{- if .Values.metrics.serviceMonitor.enabled }}
{{- $name := printf "%s-metrics" (include "tokenway.name" .) }}
{{- $monitor := .Values.metrics.serviceMonitor }}
{{- $standalone := eq .Values.mode "standalone" }}
{{- /* The backend's metrics share its API port, which the policy opens only to named scrapers. */}}
{{- $reachable := or (not .Values.networkPolicy.enabled) .Values.networkPolicy.scrapers }}
{{- $backend := and (not .Values.pool.selector) $reachable -}}
# Apart from the main Service, which may be a public load balancer.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tokenway.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tokenway.pickerLabels" . | nindent 4 }}
  ports:
    - {name: picker, port: 9090}
    {{- if $standalone }}
    - {name: envoy, port: 19001}
    {{- end }}
{{- if $backend }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenway.name" . }}-backend
  labels: {{- include "tokenway.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector: {{- include "tokenway.backendLabels" . | nindent 4 }}
  ports:
    - {name: backend, port: {{ first .Values.pool.ports }}}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "tokenway.name" . }}
  labels: {{- merge (dict) $monitor.labels (include "tokenway.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tokenway.labels" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: picker
      interval: {{ $monitor.interval }}
      honorLabels: true  # or the operator's own "endpoint" label would displace the picker's
      {{- if .Values.metrics.auth }}
      authorization:
        credentials: {name: {{ $name }}, key: token}
      {{- end }}
    {{- if $standalone }}
    - {port: envoy, path: /stats/prometheus, interval: {{ $monitor.interval }}}
    {{- end }}
    {{- if $backend }}
    - {port: backend, interval: {{ $monitor.interval }}}
    {{- end }}
{{- if .Values.metrics.auth }}
{{- $reader := printf "%s:read-metrics" (include "tokenway.clusterName" .) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "tokenway.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $name }}
  labels: {{- include "tokenway.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: {{ $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $reader }}
  labels: {{- include "tokenway.labels" . | nindent 4 }}
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $reader }}
  labels: {{- include "tokenway.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $reader }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
{{- end }}
