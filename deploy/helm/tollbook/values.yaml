image:
  # Build deploy/Dockerfile, push it to a registry of yours, and name it here with its tag.
  name: tollbook
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret with the keys kafka, clickhouse and postgres (connection strings), admin-token
# and node-token. With control.webhookURL, also webhook-secret, and with control.stripe.enabled, stripe-key.
# Gateways get only kafka and node-token.
secretName: tollbook

# A ServiceAccount of yours for every pod, such as one with an IAM role for Kafka. "" is the namespace's default.
serviceAccountName: ""

tls:
  # A Secret with tls.crt and tls.key. With it, every listener takes TLS alone.
  secretName: ""
  # Its key that holds the authority, or "" for the system's.
  caKey: ca.crt
  # The name that gateways expect of control and allocators. By default it is RELEASE-control.
  serverName: ""

region: ""
logLevel: info

# For every role, such as an authority's file that a connection string names.
extraVolumes: []
extraVolumeMounts: []

# Needs the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}

# Each pod but the gateways may open 16 connections to PostgreSQL. The six below leave
# its default max_connections of 100 no room for an upgrade, so raise that.
#
# Each role also takes env (a map of more variables), nodeSelector, tolerations and affinity.
gateway:
  replicas: 2
  upstream: ""
  # Ports at which other proxies ask for decisions. 0 is off. Gateways pass
  # outcomes on to each other by UDP at these ports, so trusted_proxies must cover their pods too.
  forwardAuthPort: 0
  envoyPort: 0
  serviceType: ClusterIP
  # A pod that is stopping stays open for the first, while its Service moves away. Its requests may then take the second to end.
  drainDelaySeconds: 5
  gracePeriodSeconds: 60
  spool:
    size: 4GiB
    whenFull: refuse
    # The claim outlives its pod, and must hold the spool and the snapshot.
    volumeSize: 6Gi
    storageClass: ""
  resources:
    requests: {cpu: "1", memory: 512Mi}

control:
  # 0 for a region that has only gateways and allocators; then give gateway.env a TOLLBOOK_CONTROL.
  replicas: 2
  webhookURL: ""
  # Lets `bill push` send invoices to Stripe. autoPush sends them at each close, and tax has Stripe Tax add tax.
  stripe: {enabled: false, autoPush: false, tax: false}
  # The URL at which your ingress offers the Service RELEASE-portal to tenants. "" is off.
  portalURL: ""
  # A topic of yours with CloudEvents, on the Secret's kafka. "" is off.
  eventsTopic: ""
  # Accepted events wait here until they are delivered.
  spool:
    size: 1GiB
    # The claim outlives its pod, and must hold the spool and the scratch files of imports.
    volumeSize: 10Gi
    storageClass: ""
  resources:
    requests: {cpu: 500m, memory: 512Mi}

consumer:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 512Mi}

allocator:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 256Mi}
