{{- /* Ingress only: no chart can know the addresses of DNS, the API server and the model hub. */}}
{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $standalone := eq .Values.mode "standalone" }}
{{- $gateways := $policy.gateways }}
{{- if and (not $gateways) (eq .Values.gateway.provider "istio") }}
{{- $namespace := dict "kubernetes.io/metadata.name" (.Values.gateway.namespace | default .Release.Namespace) }}
{{- $gateways = list (dict "namespaceSelector" (dict "matchLabels" $namespace)) }}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tokenway.name" . }}-picker
  labels: {{- include "tokenway.pickerLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenway.pickerLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ ternary 8080 9002 $standalone }}}]
      {{- with ternary $policy.clients $gateways $standalone }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports: [{port: 9090}{{ if $standalone }}, {port: 19001}{{ end }}]
      {{- with $policy.scrapers }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    # Health, for load balancers. A pod's own node, and so the kubelet, is always let in.
    - ports: [{port: 9003}]
{{- if .Values.state.valkey.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tokenway.name" . }}-valkey
  labels: {{- include "tokenway.valkeyLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenway.valkeyLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {{- include "tokenway.pickerLabels" . | nindent 14 }}
{{- end }}
{{- if not .Values.pool.selector }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tokenway.name" . }}-backend
  labels: {{- include "tokenway.backendLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenway.backendLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ first .Values.pool.ports }}}]
      {{- if or $standalone $gateways }}
      from:
        - podSelector:
            matchLabels: {{- include "tokenway.pickerLabels" . | nindent 14 }}
        {{- if gt (int .Values.backend.prefill.replicas) 0 }}
        - podSelector:
            matchLabels: {{- include "tokenway.backendLabels" . | nindent 14 }}
        {{- end }}
        {{- with concat $policy.scrapers (ternary list $gateways $standalone) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
