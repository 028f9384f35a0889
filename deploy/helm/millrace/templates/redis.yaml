{{- if not .Values.redis.url }}
{{- /* The password goes through standard input, to stay out of the process list. Nothing is saved:
the learner asks again for whatever Redis loses. */}}
{{- $script := `exec valkey-server - <<END
bind 0.0.0.0
save ""
requirepass "$(cat /secrets/redis_password)"
END
` }}
{{- include "millrace.service" (dict
  "root" . "component" "redis" "values" .Values.redis "bare" true
  "command" (list "sh" "-c" $script) "secrets" (list "redis_password")
  "ports" (dict "redis" 6379) "callers" (list "api" "learner" "rollout" "teacher")
) }}
{{- end }}
