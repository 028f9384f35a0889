{{/* The variables of a "millrace.service". Those in values replace the chart's own. */}}
{{- define "millrace.env" -}}
{{- $values := .root.Values -}}
{{- $layers := list .env .values.env -}}
{{- if not .bare -}}
{{- $layers = list (include "millrace.commonEnv" . | fromYaml) .env $values.env .values.env -}}
{{- end -}}
{{- $env := dict -}}
{{- range $layers }}{{ range $name, $value := . }}{{ $_ := set $env $name $value }}{{ end }}{{ end -}}
{{- range $name, $value := $env }}
{{- if kindIs "map" $value }}
- {name: {{ quote $name }}, valueFrom: {{ toJson $value }}}
{{- else }}
- {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "millrace.commonEnv" -}}
{{- $values := .root.Values -}}
MILLRACE_BIND: 0.0.0.0
MILLRACE_PORT: {{ .ports.http }}
MILLRACE_ADVERTISE: {fieldRef: {fieldPath: status.podIP}}
MILLRACE_URL: {{ include "millrace.url" .root }}
MILLRACE_REDIS_URL: {{ $values.redis.url | default (printf "redis://%s-redis:6379" (include "millrace.name" .root)) | quote }}
MILLRACE_NAMESPACE: {{ include "millrace.stack" .root | quote }}
MILLRACE_LOG_FORMAT: json
{{- range .secrets }}
MILLRACE_{{ upper . }}_FILE: /secrets/{{ . }}
{{- end }}
{{- if .storage }}
MILLRACE_STORAGE: /storage
{{- end }}
{{- if has "worker_secret" .secrets }}
XDG_CACHE_HOME: /cache
HF_HOME: /cache/huggingface
{{- with $values.secrets.hub }}
HF_TOKEN: {secretKeyRef: {name: {{ quote . }}, key: token}}
{{- end }}
{{- end }}
{{- if and (hasKey .values "gpus") (not .values.gpus) }}
MILLRACE_DEVICE: cpu
MILLRACE_DEVICE_ID: {fieldRef: {fieldPath: spec.nodeName}} # those on one node take turns
{{- end }}
{{- end }}

{{/* The volumes of a "millrace.service", each with its path and source. */}}
{{- define "millrace.mounts" -}}
{{- $root := .root -}}
{{- $values := $root.Values -}}
{{- with .secrets }}
secrets:
  path: /secrets
  readOnly: true
  source:
    projected:
      defaultMode: 0440
      sources:
        {{- range . }}
        {{- if and (eq . "redis_password") $values.redis.url }}
        - secret:
            name: {{ required "redis.url needs redis.passwordSecret" $values.redis.passwordSecret | quote }}
            items: [{key: password, path: {{ . }}}]
        {{- else }}
        - secret:
            name: {{ include "millrace.secret" $root | quote }}
            items: [{key: {{ . }}, path: {{ . }}}]
        {{- end }}
        {{- end }}
{{- end }}
{{- if .storage }}
storage:
  path: /storage
  source: {persistentVolumeClaim: {claimName: {{ include "millrace.claim" $root | quote }}}}
{{- end }}
{{- with .values.sharedMemory }}
shared-memory:
  path: /dev/shm
  source: {emptyDir: {medium: Memory, sizeLimit: {{ . }}}}
{{- end }}
{{- if has "worker_secret" .secrets }}
cache:
  path: /cache
  {{- with $values.cache.existingClaim }}
  source: {persistentVolumeClaim: {claimName: {{ quote . }}}}
  {{- else }}
  source: {emptyDir: {}}
  {{- end }}
{{- with $values.models.existingClaim }}
models:
  path: /models
  readOnly: true
  source: {persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}}
{{- end }}
{{- end }}
{{- end }}
