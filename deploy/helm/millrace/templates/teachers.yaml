{{- include "millrace.service" (dict "root" . "component" "teacher" "values" .Values.teacher) }}
{{- range $pool, $changes := .Values.teacherPools }}
{{- $values := omit $.Values.teacher "replicas" }}
{{- range $key, $value := $changes }}{{ $_ := set $values $key $value }}{{ end }}
---
{{ include "millrace.service" (dict
  "root" $ "component" "teacher" "name" (printf "teacher-%s" $pool) "values" $values
  "env" (dict "MILLRACE_POOL" $pool)
) }}
{{- end }}
