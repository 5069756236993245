# A site behind tollbook. Run: tollbook serve --forward-auth 127.0.0.1:8082
http:
  middlewares:
    tollbook:
      forwardAuth:
        # Remove &any_host if each service's hosts have a router of their own.
        address: http://127.0.0.1:8082/?key_headers=Authorization,X-Api-Key&any_host
        # Traefik sets X-Forwarded-For, -Host, -Method and -Uri from the request itself.
        trustForwardHeader: false
        # Of the client's words, only its key gets through. If an earlier middleware
        # overwrites identity.tenant_header on every request, add that header here.
        # If identity.key_headers names another header, add it here and to key_headers above.
        authRequestHeaders: [Authorization, X-Api-Key]
        # These go to the upstream, which may copy them to its response. Traefik cannot.
        authResponseHeaders:
          - X-Request-Id
          - RateLimit-Policy
          - RateLimit
          - X-RateLimit-Limit
          - X-RateLimit-Remaining
          - X-RateLimit-Reset
  routers:
    api:
      rule: PathPrefix(`/`)
      middlewares: [tollbook]
      service: api
  services:
    api:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:9000
