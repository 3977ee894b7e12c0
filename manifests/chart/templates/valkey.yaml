{{- if .Values.state.valkey.enabled }}
{{- $name := printf "%s-valkey" (include "tokenway.name" .) }}
{{- $valkey := .Values.state.valkey }}
{{- /* An upgrade keeps the password: running pods would not hear of a new one. */}}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $name | default dict }}
{{- $password := dig "data" "password" "" $installed | b64dec | default (randAlphaNum 32) -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "tokenway.valkeyLabels" . | nindent 4 }}
data:
  password: {{ b64enc $password | quote }}
  url: {{ printf "redis://:%s@%s:6379" $password $name | b64enc | quote }}
  valkey.conf: {{ printf "requirepass %s\n" $password | b64enc | quote }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tokenway.valkeyLabels" . | nindent 4 }}
spec:
  selector: {{- include "tokenway.valkeyLabels" . | nindent 4 }}
  ports:
    - {name: tcp-valkey, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "tokenway.valkeyLabels" . | nindent 4 }}
spec:
  replicas: 1
  # Two at once would split the pickers between them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tokenway.valkeyLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenway.valkeyLabels" . | nindent 8 }}
      {{- with $valkey.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      {{- include "tokenway.pod" (list . $valkey) | nindent 6 }}
      containers:
        - name: valkey
          {{- include "tokenway.image" (list . $valkey.image) | nindent 10 }}
          command: [valkey-server]
          args:
            - /etc/tokenway/valkey/valkey.conf  # keeps the password off the command line
            - --bind
            - {{ include "tokenway.host" . | quote }}
            - --save  # nothing here is worth a disk
            - ""
            - --appendonly
            - "no"
            - --maxmemory
            - {{ $valkey.maxMemory | quote }}
            - --maxmemory-policy
            - allkeys-lru
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: valkey}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $valkey.resources | nindent 12 }}
          {{- include "tokenway.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/tokenway/valkey, readOnly: true}
      volumes:
        - {name: config, secret: {secretName: {{ $name }}, items: [{key: valkey.conf, path: valkey.conf}]}}
{{- end }}
