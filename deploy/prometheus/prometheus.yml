# For the Compose fleet. Elsewhere, scrape every process's --admin address, in a job with "tollbook" in its name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tollbook
    dns_sd_configs:
      - {names: [gateway-1, gateway-2, control, consumer, allocator], type: A, port: 8081}
