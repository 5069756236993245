apiVersion: v2
name: tollbook
description: API quota enforcement whose books balance. It needs Kafka, ClickHouse and PostgreSQL, and installs none of them.
type: application
version: 0.1.0
kubeVersion: ">=1.25.0-0"
