{{- if not .Values.secrets.existing }}
{{- $before := dig "data" dict (lookup "v1" "Secret" .Release.Namespace (include "millrace.secret" .)) -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "millrace.metadata" (list . "secrets") | nindent 2 }}
data:
  {{- range list "token" "worker_secret" "redis_password" "sandbox_secret" }}
  {{ . }}: {{ get $before . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
