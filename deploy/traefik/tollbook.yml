# A site behind tollbook. Run: tollbook serve --forward-auth 127.0.0.1:8082 --outcome-log /var/log/traefik/tollbook.log
http:
  middlewares:
    tollbook:
      forwardAuth:
        # Remove &any_host if each service's hosts have a router of their own.
        # meter_headers lists, with commas, the headers that the accessLog in traefik.yml keeps.
        address: http://127.0.0.1:8082/outcomes?key_headers=Authorization,X-Api-Key&echo_keys&any_host&meter_headers=X-Usage-Output
        # The log's ClientUsername carries the secret by which tollbook knows the request. Put this
        # middleware after any other that authenticates, which would overwrite that.
        headerField: Tollbook-Outcome
        # Traefik sets X-Forwarded-For, -Host, -Method and -Uri from the request itself.
        trustForwardHeader: false
        # Of the client's words, only its key gets through. If an earlier middleware
        # overwrites identity.tenant_header on every request, add that header here.
        # If identity.key_headers names another header, add it here, to key_headers above and to authResponseHeaders.
        authRequestHeaders: [Authorization, X-Api-Key]
        # The upstream is told who is calling. This drops a client's own, whatever stands for the dash.
        authResponseHeadersRegex: (?i)^Tollbook.(Tenant|Application|Credential|Plan)$
        authResponseHeaders:
          # With echo_keys tollbook repeats these, except for the key or the JWT by which it knew the caller.
          - Authorization
          - X-Api-Key
          # These go to the upstream, which may copy them to its response. Traefik cannot.
          - X-Request-Id
          - RateLimit-Policy
          - RateLimit
          - X-RateLimit-Limit
          - X-RateLimit-Remaining
          - X-RateLimit-Reset
    # forwardAuth can neither answer a preflight nor add to a response, so Traefik must do CORS itself.
    # For web pages, list their origins here, and put this first in the router's middlewares.
    pages:
      headers:
        accessControlAllowOriginList: [https://app.example.org]
        accessControlAllowMethods: [GET, HEAD, POST, PUT, PATCH, DELETE]
        accessControlAllowHeaders: [Authorization, X-Api-Key, Content-Type]
        accessControlExposeHeaders: [X-Request-Id, RateLimit-Policy, RateLimit, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset, Retry-After, WWW-Authenticate]
        accessControlMaxAge: 600
        addVaryHeader: true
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
