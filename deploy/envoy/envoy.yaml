# A site behind tollbook. Run: tollbook serve --envoy 127.0.0.1:8083
static_resources:
  listeners:
    - address:
        socket_address: {address: 0.0.0.0, port_value: 8000}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: api
                # Without this, remote_address is whatever the client wrote in X-Forwarded-For.
                use_remote_address: true
                # Envoy adds tollbook's request id to any that is there, so there must be none.
                generate_request_id: false
                early_header_mutation_extensions:
                  - name: envoy.http.early_header_mutation.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations: [{remove: x-request-id}]
                # tollbook bills each request by its entry here. None holds a key.
                access_log:
                  - name: envoy.access_loggers.http_grpc
                    filter:
                      metadata_filter:
                        match_if_key_not_found: false
                        matcher: {filter: envoy.filters.http.ratelimit, path: [{key: outcome}], value: {present_match: true}}
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.grpc.v3.HttpGrpcAccessLogConfig
                      common_config:
                        log_name: tollbook
                        transport_api_version: V3
                        grpc_service: {envoy_grpc: {cluster_name: tollbook}}
                        # Send each at once, since a request holds its concurrency slots until then.
                        buffer_size_bytes: 0
                      # A gRPC call is billed by these.
                      additional_request_headers_to_log: [content-type, grpc-timeout]
                      additional_response_headers_to_log: [content-type, grpc-status]
                      additional_response_trailers_to_log: [grpc-status]
                route_config:
                  virtual_hosts:
                    - name: api
                      domains: ["*"]
                      routes:
                        # By default Envoy cuts off an answer that takes over 15 s in all, or is quiet for 5 minutes.
                        - match: {prefix: /, grpc: {}}
                          route: {cluster: api_grpc, timeout: 0s, idle_timeout: 0s}
                        - match: {prefix: /}
                          route: {cluster: api, timeout: 0s, idle_timeout: 3600s}
                      # tollbook's take their place.
                      response_headers_to_remove:
                        [x-request-id, ratelimit-policy, ratelimit, x-ratelimit-limit, x-ratelimit-remaining, x-ratelimit-reset]
                      # Otherwise a route with rate_limits of its own would not send these.
                      typed_per_filter_config:
                        envoy.filters.http.ratelimit:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                          vh_rate_limits: INCLUDE
                      # Envoy drops a whole descriptor if one action has no value, and with none left it asks nobody.
                      # So headers have skip_if_absent, and the address, which a Unix socket lacks, stands apart.
                      rate_limits:
                        - actions:
                            - request_headers: {header_name: ":method", descriptor_key: method}
                            - request_headers: {header_name: ":path", descriptor_key: path, skip_if_absent: true}
                            - request_headers: {header_name: ":authority", descriptor_key: host, skip_if_absent: true}
                            - request_headers: {header_name: content-type, descriptor_key: content_type, skip_if_absent: true}
                            - request_headers: {header_name: x-api-key, descriptor_key: key, skip_if_absent: true}
                            - request_headers: {header_name: authorization, descriptor_key: authorization, skip_if_absent: true}
                            # If identity.key_headers names another header, add it to key_headers, and add an action such as:
                            # - request_headers: {header_name: x-customer-key, descriptor_key: "header:x-customer-key", skip_if_absent: true}
                            - generic_key: {descriptor_key: key_headers, descriptor_value: "Authorization,X-Api-Key"}
                            # Remove this if each service's hosts have a virtual host of their own.
                            - generic_key: {descriptor_key: any_host, descriptor_value: "true"}
                            # These are for CORS. preflights promises the mapper for 204 below.
                            - request_headers: {header_name: origin, descriptor_key: "header:origin", skip_if_absent: true}
                            - request_headers: {header_name: access-control-request-method, descriptor_key: "header:access-control-request-method", skip_if_absent: true}
                            - request_headers: {header_name: access-control-request-headers, descriptor_key: "header:access-control-request-headers", skip_if_absent: true}
                            - generic_key: {descriptor_key: preflights, descriptor_value: "true"}
                            # This promises the access_log above. Without it, a request is billed when it is allowed.
                            - generic_key: {descriptor_key: outcomes, descriptor_value: "true"}
                        - actions: [remote_address: {}]
                        # If an earlier filter authenticates tenants, add a descriptor with the entry tenant, from its metadata.
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: tollbook
                      # After the default of 20 ms Envoy would give up on requests that tollbook goes on to bill.
                      timeout: 2s
                      # With false, requests are served unlimited and unbilled while tollbook is down.
                      failure_mode_deny: true
                      status_on_error: {code: ServiceUnavailable}
                      disable_x_envoy_ratelimited_header: true
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: {envoy_grpc: {cluster_name: tollbook}}
                  # This tells the upstream who is calling, and removes the key or the JWT by which tollbook knew that. It also
                  # copies the headers and trailers that tollbook meters a request by to its log entry. It holds nothing back.
                  - name: envoy.filters.http.lua
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: |
                          local own = {tenant = true, application = true, credential = true, plan = true}
                          local function drop_forged(fields)
                            local forged = {}
                            for name in pairs(fields) do
                              if own[name:match("^tollbook.(.+)")] then forged[name] = true end
                            end
                            for name in pairs(forged) do fields:remove(name) end
                          end
                          function envoy_on_request(handle)
                            local headers = handle:headers()
                            drop_forged(headers)
                            local answer = handle:streamInfo():dynamicMetadata():get("envoy.filters.http.ratelimit") or {}
                            for name in (answer.withhold or ""):gmatch("[^,]+") do headers:remove(name) end
                            for name, value in pairs(answer.identity or {}) do headers:replace(name, value) end
                            local trailers = handle:trailers()
                            if trailers then drop_forged(trailers) end
                          end
                          local function copy(handle, names, fields)
                            for name in names:gmatch("[^,]+") do
                              local count = fields and fields:getNumValues(name) or 0
                              if count > 0 then
                                handle:streamInfo():dynamicMetadata():set("tollbook.headers", name, fields:getAtIndex(name, count - 1))
                              end
                            end
                          end
                          function envoy_on_response(handle)
                            local answer = handle:streamInfo():dynamicMetadata():get("envoy.filters.http.ratelimit")
                            if answer and answer.cors then -- tollbook's take their place
                              handle:headers():remove("access-control-allow-origin")
                              handle:headers():remove("access-control-allow-credentials")
                            end
                            if answer and answer.meter_headers then
                              copy(handle, answer.meter_headers, handle:headers())
                              copy(handle, answer.meter_headers, handle:trailers())
                            end
                          end
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                # The filter makes every refusal a 429. These restore the status that tollbook meant.
                local_reply_config:
                  mappers:
                    - status_code: 204
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {string_match: {exact: "204"}}}
                    - status_code: 400
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {string_match: {exact: "400"}}}
                    - status_code: 401
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {string_match: {exact: "401"}}}
                    - status_code: 402
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {string_match: {exact: "402"}}}
                    - status_code: 403
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {string_match: {exact: "403"}}}
                    - status_code: 500
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {string_match: {exact: "500"}}}
                    - status_code: 502
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {string_match: {exact: "502"}}}
                    - status_code: 503
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {string_match: {exact: "503"}}}
                    - status_code: 504
                      filter:
                        metadata_filter:
                          match_if_key_not_found: false
                          matcher: {filter: envoy.filters.http.ratelimit, path: [{key: status}], value: {string_match: {exact: "504"}}}
  clusters:
    - name: tollbook
      connect_timeout: 1s
      # Past the default of 1,024 calls at once, Envoy acts as if tollbook were down.
      circuit_breakers:
        thresholds: [{max_requests: 100000, max_pending_requests: 100000}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: tollbook
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8083}}}
    - name: api
      connect_timeout: 5s
      # Without this Envoy drops HTTP/1.1 trailers, in which a stream may report its meters.
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http_protocol_options: {enable_trailers: true}}
      load_assignment:
        cluster_name: api
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9000}}}
    # The upstream of gRPC calls, over HTTP/2.
    - name: api_grpc
      connect_timeout: 5s
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: api_grpc
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9000}}}
