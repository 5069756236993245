{{/* Each of these takes (dict "root" $ "role" ROLE). */}}

{{- define "tollbook.name" -}}
{{ .root.Release.Name | trunc 42 | trimSuffix "-" }}-{{ .role }}
{{- end }}

{{- define "tollbook.labels" -}}
app.kubernetes.io/name: tollbook
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "tollbook.metadata" -}}
name: {{ include "tollbook.name" . }}
labels: {{- include "tollbook.labels" . | nindent 2 }}
{{- end }}

{{- define "tollbook.serverName" -}}
{{ .root.Values.tls.serverName | default (include "tollbook.name" (dict "root" .root "role" "control")) }}
{{- end }}

{{/* Settings are variables, not flags, so that `kubectl exec POD -- tollbook doctor` has them too. */}}
{{- define "tollbook.env" -}}
{{- $v := .root.Values }}
{{- $env := dict "TOLLBOOK_ROLES" .role "TOLLBOOK_REGION" $v.region "TOLLBOOK_LOG_FORMAT" "json" "TOLLBOOK_LOG_LEVEL" $v.logLevel }}
{{- if $v.tls.secretName }}
  {{- $_ := set $env "TOLLBOOK_TLS_CERT" "/etc/tollbook/tls/tls.crt" }}
  {{- $_ := set $env "TOLLBOOK_TLS_KEY" "/etc/tollbook/tls/tls.key" }}
  {{- $_ := set $env "TOLLBOOK_TLS_SERVER_NAME" (include "tollbook.serverName" .) }}
  {{- with $v.tls.caKey }}{{ $_ := set $env "TOLLBOOK_TLS_CA" (print "/etc/tollbook/tls/" .) }}{{ end }}
{{- end }}
{{- $secrets := dict "TOLLBOOK_CLICKHOUSE" "clickhouse" "TOLLBOOK_POSTGRES" "postgres" }}
{{- if eq .role "gateway" }}
  {{- $secrets = dict }}
  {{- $control := include "tollbook.name" (dict "root" .root "role" "control") }}
  {{- $_ := set $env "TOLLBOOK_CONTROL" (printf "%s://%s:8081" (ternary "http" "https" (empty $v.tls.secretName)) $control) }}
  {{- $_ := set $env "TOLLBOOK_UPSTREAM" $v.gateway.upstream }}
  {{- $_ := set $env "TOLLBOOK_SPOOL_SIZE" $v.gateway.spool.size }}
  {{- $_ := set $env "TOLLBOOK_SPOOL_FULL" $v.gateway.spool.whenFull }}
  {{- $_ := set $env "TOLLBOOK_DRAIN_DELAY" (print (int $v.gateway.drainDelaySeconds) "s") }}
  {{- $_ := set $env "TOLLBOOK_GRACE_PERIOD" (print (int $v.gateway.gracePeriodSeconds) "s") }}
  {{- with $v.gateway.forwardAuthPort }}{{ $_ := set $env "TOLLBOOK_FORWARD_AUTH" (print ":" .) }}{{ end }}
  {{- with $v.gateway.envoyPort }}{{ $_ := set $env "TOLLBOOK_ENVOY" (print ":" .) }}{{ end }}
{{- else if eq .role "control" }}
  {{- $_ := set $secrets "TOLLBOOK_ADMIN_TOKEN" "admin-token" }}
  {{- $_ := set $env "TOLLBOOK_SPOOL_SIZE" $v.control.spool.size }}
  {{- $_ := set $env "TOLLBOOK_EVENTS_TOPIC" $v.control.eventsTopic }}
  {{- with $v.control.webhookURL }}
    {{- $_ := set $env "TOLLBOOK_WEBHOOK_URL" . }}
    {{- $_ := set $secrets "TOLLBOOK_WEBHOOK_SECRET" "webhook-secret" }}
  {{- end }}
  {{- if $v.control.stripe.enabled }}
    {{- $_ := set $secrets "TOLLBOOK_STRIPE_KEY" "stripe-key" }}
    {{- $_ := set $env "TOLLBOOK_STRIPE_AUTO_PUSH" $v.control.stripe.autoPush }}
    {{- $_ := set $env "TOLLBOOK_STRIPE_TAX" $v.control.stripe.tax }}
  {{- end }}
  {{- with $v.control.portalURL }}
    {{- $_ := set $env "TOLLBOOK_PORTAL" ":8082" }}
    {{- $_ := set $env "TOLLBOOK_PORTAL_URL" . }}
  {{- end }}
{{- end }}
{{- if ne .role "allocator" }}{{ $_ := set $secrets "TOLLBOOK_KAFKA" "kafka" }}{{ end }}
{{- if ne .role "consumer" }}{{ $_ := set $secrets "TOLLBOOK_NODE_TOKEN" "node-token" }}{{ end }}
{{- range $name, $value := (index $v .role).env }}{{ $_ := set $env $name (toString $value) }}{{ end }}
{{- range $name, $value := $env }}
{{- if $value }}
- name: {{ $name }}
  value: {{ $value | toString | replace "$" "$$" | quote }}
{{- end }}
{{- end }}
{{- range $name, $key := $secrets }}
- name: {{ $name }}
  valueFrom:
    secretKeyRef: {name: {{ $v.secretName | quote }}, key: {{ $key }}}
{{- end }}
{{- end }}

{{- define "tollbook.pod" -}}
{{- $v := .root.Values }}
{{- $own := index $v .role }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $v.tls.secretName) -}}
metadata:
  labels: {{- include "tollbook.labels" . | nindent 4 }}
spec:
  {{- with $v.serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- if eq .role "gateway" }}
  # The 20 s are for the spool, and some to spare.
  terminationGracePeriodSeconds: {{ add $own.drainDelaySeconds $own.gracePeriodSeconds 20 }}
  {{- else }}
  terminationGracePeriodSeconds: 40
  {{- end }}
  securityContext:
    runAsNonRoot: true
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "tollbook.labels" . | nindent 10 }}
  {{- with pick $own "nodeSelector" "tolerations" "affinity" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  imagePullSecrets: {{ toJson $v.image.pullSecrets }}
  containers:
    - name: tollbook
      image: {{ $v.image.name | quote }}
      imagePullPolicy: {{ $v.image.pullPolicy }}
      args: [serve]
      env: {{- include "tollbook.env" . | trim | nindent 8 }}
      ports:
        - {name: admin, containerPort: 8081}
      startupProbe: # a migration, or a large snapshot, takes a while
        httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
        periodSeconds: 2
        failureThreshold: 300
      livenessProbe:
        httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }}}
        periodSeconds: 5
        timeoutSeconds: 3
      {{- if eq .role "control" }}
      lifecycle:
        preStop: # SIGTERM closes the listeners at once, and the Service takes a moment to know
          exec: {command: [sleep, "5"]}
      {{- end }}
      resources: {{ toJson $own.resources }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: data, mountPath: /var/lib/tollbook}
        - {name: tmp, mountPath: /tmp}
        {{- if $v.tls.secretName }}
        - {name: tls, mountPath: /etc/tollbook/tls, readOnly: true}
        {{- end }}
        {{- range $v.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- if not (has .role (list "gateway" "control")) }}
    - {name: data, emptyDir: {}}
    {{- end }}
    {{- with $v.tls.secretName }}
    - {name: tls, secret: {secretName: {{ quote . }}}}
    {{- end }}
    {{- range $v.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
