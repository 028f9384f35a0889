{{- with .Values.ingress }}{{ if .enabled -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "millrace.metadata" (list $ "api") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}]
  {{- end }}
  rules:
    - host: {{ required "ingress.enabled needs ingress.host" .host | quote }}
      http:
        paths:
          # Only what needs a user's token: not the metrics, nor the workers' files.
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: {{ include "millrace.name" $ }}-api, port: {name: http}}
{{- end }}{{ end }}
