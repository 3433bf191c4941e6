# An Envoy that asks shedder about each request. To add that to your own, copy the three parts marked "shedder".
static_resources:
  listeners:
    - address: { socket_address: { address: 0.0.0.0, port_value: 8080 } }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: site
                use_remote_address: true
                route_config:
                  virtual_hosts:
                    - name: site
                      domains: ["*"]
                      routes: [{ match: { prefix: / }, route: { cluster: backend } }]

                # shedder, 1 of 3. Envoy takes a 503 for a failure to ask, so the refusal comes as a 429.
                local_reply_config:
                  mappers:
                    - filter:
                        and_filter:
                          filters:
                            - response_flag_filter: { flags: [UAEX] }
                            - status_code_filter: { comparison: { op: EQ, value: { default_value: 429, runtime_key: shedder } } }
                      status_code: 503

                http_filters:
                  # shedder, 2 of 3. These go just before the router, after your access control and cache.
                  - name: shedder
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      failure_mode_allow: true
                      allowed_headers: { patterns: [{ safe_regex: { regex: ".*" } }] }
                      disallowed_headers: { patterns: [{ exact: transfer-encoding }, { exact: expect }, { exact: upgrade }, { exact: connection }] }
                      http_service:
                        server_uri: { uri: shedder, cluster: shedder, timeout: 0.04s }
                        authorization_request:
                          headers_to_add:
                            - { key: x-refuse-status, value: "429" }
                            - { key: x-forwarded-method, value: "%REQ(:METHOD)%" }
                            - { key: x-forwarded-uri, value: "%REQ(:PATH)%" }
                            - { key: x-forwarded-host, value: "%REQ(:AUTHORITY)%" }
                            - { key: x-forwarded-for, value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%" }
                            - { key: x-forwarded-port, value: "%DOWNSTREAM_DIRECT_LOCAL_PORT%" }
                        authorization_response:
                          allowed_client_headers: { patterns: [{ exact: retry-after }, { exact: x-reason }, { exact: cache-control }, { prefix: grpc- }] }
                          dynamic_metadata_from_headers: { patterns: [{ exact: x-priority }] }
                  # The backend gets shedder's tier, and never the client's.
                  - name: shedder-tier
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                      mutations:
                        request_mutations:
                          - remove: x-priority
                          - remove: x_priority
                          - remove: x-retry-attempt
                          - append: { header: { key: x-priority, value: "%DYNAMIC_METADATA(envoy.filters.http.ext_authz:x-priority)%" } }

                  - name: envoy.filters.http.router
                    typed_config: { "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router }

  clusters:
    # shedder, 3 of 3.
    - name: shedder
      connect_timeout: 0.04s
      load_assignment:
        cluster_name: shedder
        endpoints: [{ lb_endpoints: [{ endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 9474 } } } }] }]

    - name: backend
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          use_downstream_protocol_config: { http_protocol_options: {}, http2_protocol_options: {} }
      load_assignment:
        cluster_name: backend
        endpoints: [{ lb_endpoints: [{ endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 9000 } } } }] }]
