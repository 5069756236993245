# For the Compose fleet. Elsewhere, scrape every process's --admin address, in a job with "tollbook" in its name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tollbook
    # A stopped container leaves DNS. Listed here, it stays a target, and is down for as long as it is stopped.
    static_configs:
      - targets: ["gateway-1:8081", "gateway-2:8081", "control:8081"]
    # These roles may have replicas.
    dns_sd_configs:
      - {names: [consumer, allocator], type: A, port: 8081}
