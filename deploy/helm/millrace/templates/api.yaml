{{- $values := deepCopy .Values.api }}
{{- $affinity := include "millrace.besideStorage" (list . "learner") | fromYamlArray }}
{{- if $affinity }}
{{- /* It follows the learner, so it must be let onto the learner's node. */}}
{{- $learners := append (.Values.learner.tolerations | default list) (include "millrace.gpuToleration" . | fromYaml) }}
{{- $_ := set $values "tolerations" (concat ($values.tolerations | default list) $learners) }}
{{- end }}

{{- $ingress := list }}
{{- if or .Values.networkPolicy.clients .Values.ingress.enabled }}
{{- $ingress = list (dict "from" .Values.networkPolicy.clients "ports" (list (dict "port" 8000))) }}
{{- end }}

{{- include "millrace.service" (dict
  "root" . "component" "api" "values" $values "target" "api"
  "secrets" (list "token" "worker_secret" "redis_password")
  "storage" true "affinity" $affinity
  "callers" (list "rollout" "teacher" "test") "ingress" $ingress
) }}
