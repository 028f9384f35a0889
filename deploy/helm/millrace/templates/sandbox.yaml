{{- if .Values.sandbox.replicas }}
{{- include "millrace.service" (dict
  "root" . "component" "sandbox" "values" .Values.sandbox "target" "api"
  "secrets" (list "sandbox_secret") "callers" (list "rollout")
) }}
{{- end }}
