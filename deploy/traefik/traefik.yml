# Traefik's static configuration for a site behind tollbook.
global:
  checkNewVersion: false
  sendAnonymousUsage: false
entryPoints:
  web:
    # With no forwardedHeaders here, Traefik drops a client's X-Forwarded-* headers.
    address: ":8000"
    # By default Traefik cuts off an upload after 60 s, and logs it as the client's hang-up, which is billed.
    transport: {respondingTimeouts: {readTimeout: 1h}}
# tollbook follows this file, and bills each request by its line. Add no filters, and no bufferingSize.
accessLog:
  filePath: /var/log/traefik/tollbook.log
  format: json
  fields:
    # Keep any other fields that you want.
    defaultMode: drop
    names: {ClientUsername: keep, DownstreamStatus: keep, DownstreamContentSize: keep}
    # Traefik cannot keep all of a response's headers without the request's, which hold keys. So add each header that
    # a route's meters or dimensions are read from, here and to meter_headers in tollbook.yml.
    headers:
      defaultMode: drop
      names: {X-Usage-Output: keep}
providers:
  file:
    filename: /etc/traefik/tollbook.yml
