{{/* (list TEXT LENGTH). A hash keeps long names apart where cutting them would not. */}}
{{- define "millrace.shorten" -}}
{{- $text := first . -}}
{{- if le (len $text) (last .) -}}
{{ $text }}
{{- else -}}
{{ regexReplaceAll "[-.]+$" (trunc (int (sub (last .) 7)) $text) "" }}-{{ sha256sum $text | trunc 6 }}
{{- end -}}
{{- end }}

{{/* The start of every object's name. It leaves room for "-teacher-POOL". */}}
{{- define "millrace.name" -}}
{{ include "millrace.shorten" (list .Release.Name 32) }}
{{- end }}

{{/* What tells this release from all others in a shared Redis or Prometheus. */}}
{{- define "millrace.stack" -}}
{{ include "millrace.shorten" (list (printf "%s.%s" .Release.Namespace .Release.Name) 63) }}
{{- end }}

{{- define "millrace.url" -}}
http://{{ include "millrace.name" . }}-api:8000
{{- end }}

{{- define "millrace.secret" -}}
{{ .Values.secrets.existing | default (printf "%s-secrets" (include "millrace.name" .)) }}
{{- end }}

{{- define "millrace.claim" -}}
{{ .Values.storage.existingClaim | default (printf "%s-storage" (include "millrace.name" .)) }}
{{- end }}

{{/* (list ROOT TARGET) */}}
{{- define "millrace.image" -}}
{{- $root := first . -}}
{{ $root.Values.image.repository }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}-{{ last . }}
{{- end }}

{{/* (list ROOT COMPONENT...). Selects the release's pods: all, or those of these components. */}}
{{- define "millrace.selector" -}}
matchLabels:
  app.kubernetes.io/name: millrace
  app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with rest . }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ toJson . }}}
{{- end }}
{{- end }}

{{- define "millrace.labels" -}}
{{ (include "millrace.selector" (list .) | fromYaml).matchLabels | toYaml }}
{{- end }}

{{/* (list ROOT SUFFIX LABELS...) */}}
{{- define "millrace.metadata" -}}
{{- $root := first . -}}
name: {{ include "millrace.name" $root }}-{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "millrace.labels" $root | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  {{- range slice . 2 }}{{ with . }}{{ toYaml . | nindent 2 }}{{ end }}{{ end }}
{{- end }}

{{/* "true" if several nodes can write the storage. An existing claim is asked, where it can be. */}}
{{- define "millrace.storageIsShared" -}}
{{- $modes := list .Values.storage.accessMode -}}
{{- with .Values.storage.existingClaim -}}
{{- $modes = dig "spec" "accessModes" $modes (lookup "v1" "PersistentVolumeClaim" $.Release.Namespace .) -}}
{{- end -}}
{{- if has "ReadWriteOncePod" $modes -}}
{{- fail "storage: the api and the learner both mount the claim, so it cannot be ReadWriteOncePod" -}}
{{- end -}}
{{- if has "ReadWriteMany" $modes }}true{{ end -}}
{{- end }}
