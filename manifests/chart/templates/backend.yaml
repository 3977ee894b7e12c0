{{- if not .Values.pool.selector }}
{{- $backend := .Values.backend }}
{{- $simulated := eq $backend.device "simulated" }}
{{- $split := gt (int $backend.prefill.replicas) 0 }}
{{- range $role := ternary (list "serve" "prefill") (list "serve") $split }}
{{- $prefill := eq $role "prefill" }}
{{- $labels := printf "%s\ntokenway/role: %s" (include "tokenway.backendLabels" $) $role }}
{{- with $ }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tokenway.name" . }}-{{ ternary "prefill" "backend" $prefill }}
  labels: {{- include "tokenway.backendLabels" . | nindent 4 }}
spec:
  {{- if $prefill }}
  replicas: {{ $backend.prefill.replicas }}
  {{- else if not (kindIs "invalid" $backend.replicas) }}
  replicas: {{ $backend.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $backend.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml $backend.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
        {{- if $split }}
        llm-d.ai/role: {{ ternary "prefill" "decode" $prefill }}
        {{- end }}
      {{- with $backend.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      {{- $placement := deepCopy $backend }}
      {{- if eq $backend.device "gpu" }}
      {{- $gpuNodes := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" }}
      {{- $_ := set $placement "tolerations" (append $backend.tolerations $gpuNodes) }}
      {{- end }}
      {{- include "tokenway.pod" (list . $placement) | nindent 6 }}
      {{- include "tokenway.spread" $labels | nindent 6 }}
      containers:
        - name: backend
          {{- include "tokenway.image" (list . (ternary .Values.picker.image $backend.image $simulated)) | nindent 10 }}
          {{- if $simulated }}
          command: [tokenway, backend]
          {{- end }}
          args:
            - {{ get (dict "cpu" "--device=cpu" "gpu" "--device=cuda" "simulated" "--simulated") $backend.device }}
            - {{ printf "--model=%s" $backend.model | quote }}
            - "--host={{ include "tokenway.host" . }}"
            - --port={{ first .Values.pool.ports }}
            - --drain-timeout={{ .Values.shutdown.drainSeconds }}s
            {{- if and $split (not $prefill) }}
            - {{ printf "--prefill-allow=%s" (join "," $backend.prefill.allow) | quote }}
            {{- end }}
            {{- range $backend.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: HF_HOME, value: /var/cache/models}
            {{- with $backend.hubTokenSecret }}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
            {{- end }}
            {{- with $backend.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ first .Values.pool.ports }}}
          # Covers downloading and loading the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div $backend.startupSeconds 2 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # The server refuses new requests from SIGTERM on, so every picker must have heard by then.
          lifecycle:
            preStop:
              sleep: {seconds: {{ .Values.shutdown.delaySeconds }}}
          resources: {{- $backend.resources | default (get $backend.deviceResources $backend.device) | toYaml | nindent 12 }}
          {{- include "tokenway.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: models, mountPath: /var/cache/models}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $backend.cacheClaim }}
        - {name: models, persistentVolumeClaim: {claimName: {{ quote $backend.cacheClaim }}}}
        {{- else }}
        - {name: models, emptyDir: {}}
        {{- end }}
{{- end }}
{{- end }}
{{- end }}
