# For the Compose fleet.
apiVersion: 1
providers:
  - {name: tollbook, type: file, options: {path: /etc/grafana/dashboards}}
