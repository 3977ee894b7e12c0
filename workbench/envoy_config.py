"""The Envoy configuration that puts the picker in the request path."""

import json
from dataclasses import dataclass
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Any

from envoy_data_plane.envoy.config.bootstrap import v3 as bootstrap
from envoy_data_plane.envoy.config.cluster import v3 as cluster
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.config.endpoint import v3 as endpoint
from envoy_data_plane.envoy.config.listener import v3 as listener
from envoy_data_plane.envoy.config.route import v3 as route
from envoy_data_plane.envoy.extensions.filters.http.ext_proc import v3 as ext_proc
from envoy_data_plane.envoy.extensions.filters.http.lua import v3 as lua
from envoy_data_plane.envoy.extensions.filters.http.router import v3 as router
from envoy_data_plane.envoy.extensions.filters.network.http_connection_manager import v3 as http
from envoy_data_plane.envoy.extensions.transport_sockets.tls import v3 as tls
from envoy_data_plane.envoy.extensions.upstreams.http import v3 as upstreams
from envoy_data_plane.envoy.type.matcher import v3 as matcher
from envoy_data_plane.envoy.type.metadata import v3 as metadata
from envoy_data_plane.google.protobuf import Any as Packed

from picker.extproc import headers
from workbench.envoy_drain import STAT_PREFIX

# Every request holds a gRPC stream, and Envoy's default of 1,024 would fail the rest with 500.
MAX_CONCURRENT_REQUESTS = 40_000
# A queued or non-streaming request is silent for long; Envoy's default would cut it after five minutes.
_SILENCE_LIMIT = timedelta(hours=1)
_UPLOAD_LIMIT = timedelta(minutes=5)
# Shorter than vLLM's keep-alive of five seconds, so a connection is never reused as the pod closes it.
_POD_IDLE_LIMIT = timedelta(seconds=4)
_CERTIFICATE = "listener"

# Envoy's own API key filter wants the keys inline, which would put them in a ConfigMap and need a restart
# for each change. Envoy carries on when a script fails, so this only vouches, and a route refuses the rest.
_KEY_CHECK = """\
local keys, read_at = {}, nil

local function known(key)
  if read_at ~= os.time() then
    local fresh, file = {}, assert(io.open("KEYS_FILE"))
    for word in file:read("*a"):gmatch("%S+") do fresh[word] = true end
    file:close()
    keys, read_at = fresh, os.time()
  end
  return keys[key] == true
end

function envoy_on_request(request)
  local headers = request:headers()
  local bearer = (headers:get("authorization") or ""):match("^[Bb]earer +(%S+)$")
  if known(bearer or headers:get("x-api-key") or "") then
    request:streamInfo():dynamicMetadata():set("tokenway.keys", "known", true)
    request:clearRouteCache()
  end
end
"""


@dataclass(frozen=True, slots=True)
class Management:
    admin_port: int  # on loopback: whoever reaches it can stop Envoy
    status_port: int  # the two harmless pages of the admin port, for probes and Prometheus


@dataclass(frozen=True, slots=True)
class Gateway:
    host: str
    port: int
    picker_port: int
    picker_tls: bool = True
    certificate_source: PurePosixPath | None = None  # a file that holds certificate_source(); turns on TLS
    api_keys_file: PurePosixPath | None = None  # keys separated by white space
    management: Management | None = None


def envoy_config(gateway: Gateway) -> dict[str, Any]:
    resources = bootstrap.BootstrapStaticResources(
        listeners=[_listener(gateway)], clusters=[_picker_cluster(gateway), _pods_cluster()]
    )
    config = bootstrap.Bootstrap(static_resources=resources)
    if gateway.certificate_source:
        config.node = core.Node(id="tokenway", cluster="tokenway")  # secret discovery insists on a name
    if gateway.management:
        admin = _address("127.0.0.1", gateway.management.admin_port)
        config.admin = bootstrap.Admin(address=admin)
        resources.listeners.append(_status_listener(_address(gateway.host, gateway.management.status_port)))
        resources.clusters.append(_admin_cluster(admin))
    return config.to_dict()


def certificate_source(folder: PurePosixPath) -> dict[str, Any]:
    """Points to tls.crt and tls.key. Named this way and not inline, they are read again when renewed."""
    pair = tls.TlsCertificate(
        certificate_chain=core.DataSource(filename=str(folder / "tls.crt")),
        private_key=core.DataSource(filename=str(folder / "tls.key")),
        watched_directory=core.WatchedDirectory(path=str(folder)),
    )
    return {"resources": [Packed.pack(tls.Secret(name=_CERTIFICATE, tls_certificate=pair)).to_dict()]}


def _listener(gateway: Gateway) -> listener.Listener:
    to_pods = route.Route(
        match=route.RouteMatch(prefix="/"),
        route=route.RouteAction(cluster="pods", timeout=timedelta(0)),  # a stream has no fixed length
        # A mesh sidecar further on might obey it, and ext-proc may not touch x-envoy-* headers.
        request_headers_to_remove=["x-envoy-original-dst-host"],
    )
    routes = [_refusal(), to_pods] if gateway.api_keys_file else [to_pods]
    manager = http.HttpConnectionManager(
        stat_prefix=STAT_PREFIX,
        use_remote_address=True,  # Envoy then drops a client's retry and timeout headers
        preserve_external_request_id=True,
        stream_idle_timeout=_SILENCE_LIMIT,
        request_timeout=_UPLOAD_LIMIT,
        upgrade_configs=[http.HttpConnectionManagerUpgradeConfig(upgrade_type="websocket")],
        route_config=route.RouteConfiguration(
            virtual_hosts=[route.VirtualHost(name="all", domains=["*"], routes=routes)]
        ),
        http_filters=[
            # First, so that the picker never buffers a stranger's upload.
            *([_key_check(gateway.api_keys_file)] if gateway.api_keys_file else []),
            http.HttpFilter(name="envoy.filters.http.ext_proc", typed_config=Packed.pack(_processor())),
            _router(),
        ],
    )
    socket = _listener_tls(gateway.certificate_source) if gateway.certificate_source else None
    return _http_listener("inference", _address(gateway.host, gateway.port), manager, socket)


def _status_listener(address: core.Address) -> listener.Listener:
    routes = [
        route.Route(match=route.RouteMatch(path=path), route=route.RouteAction(cluster="admin"))
        for path in ("/ready", "/stats/prometheus")
    ]
    manager = http.HttpConnectionManager(
        stat_prefix="status",
        route_config=route.RouteConfiguration(
            virtual_hosts=[route.VirtualHost(name="status", domains=["*"], routes=routes)]
        ),
        http_filters=[_router()],
    )
    return _http_listener("status", address, manager)


def _http_listener(
    name: str,
    address: core.Address,
    manager: http.HttpConnectionManager,
    socket: core.TransportSocket | None = None,
) -> listener.Listener:
    only_filter = listener.Filter(
        name="envoy.filters.network.http_connection_manager", typed_config=Packed.pack(manager)
    )
    return listener.Listener(
        name=name,
        address=address,
        enable_reuse_port=False,  # otherwise a second Envoy would silently share the port
        filter_chains=[listener.FilterChain(filters=[only_filter], transport_socket=socket)],
    )


def _listener_tls(source: PurePosixPath) -> core.TransportSocket:
    certificate = tls.SdsSecretConfig(
        name=_CERTIFICATE,
        sds_config=core.ConfigSource(path_config_source=core.PathConfigSource(path=str(source))),
    )
    common = tls.CommonTlsContext(
        alpn_protocols=["h2", "http/1.1"], tls_certificate_sds_secret_configs=[certificate]
    )
    context = tls.DownstreamTlsContext(common_tls_context=common)
    return core.TransportSocket(name="envoy.transport_sockets.tls", typed_config=Packed.pack(context))


def _key_check(keys_file: PurePosixPath) -> http.HttpFilter:
    script = core.DataSource(inline_string=_KEY_CHECK.replace("KEYS_FILE", str(keys_file)))
    return http.HttpFilter(
        name="envoy.filters.http.lua", typed_config=Packed.pack(lua.Lua(default_source_code=script))
    )


def _refusal() -> route.Route:
    not_vouched_for = matcher.MetadataMatcher(
        filter="tokenway.keys",
        path=[matcher.MetadataMatcherPathSegment(key="known")],
        value=matcher.ValueMatcher(bool_match=True),
        invert=True,
    )
    error = {"message": "Missing or unknown API key.", "type": "invalid_request_error", "param": None}
    body = core.DataSource(inline_string=json.dumps({"error": error | {"code": "invalid_api_key"}}))
    reply_headers = {"content-type": "application/json", "www-authenticate": "Bearer"}
    return route.Route(
        match=route.RouteMatch(prefix="/", dynamic_metadata=[not_vouched_for]),
        direct_response=route.DirectResponseAction(status=401, body=body),
        response_headers_to_add=[
            core.HeaderValueOption(
                header=core.HeaderValue(key=name, value=value),
                append_action=core.HeaderValueOptionHeaderAppendAction.OVERWRITE_IF_EXISTS_OR_ADD,
            )
            for name, value in reply_headers.items()
        ],
        typed_per_filter_config={
            "envoy.filters.http.ext_proc": Packed.pack(ext_proc.ExtProcPerRoute(disabled=True))
        },
    )


def _router() -> http.HttpFilter:
    return http.HttpFilter(name="envoy.filters.http.router", typed_config=Packed.pack(router.Router()))


def _processor() -> ext_proc.ExternalProcessor:
    send = ext_proc.ProcessingModeHeaderSendMode.SEND
    full_duplex = ext_proc.ProcessingModeBodySendMode.FULL_DUPLEX_STREAMED
    return ext_proc.ExternalProcessor(
        grpc_service=core.GrpcService(envoy_grpc=core.GrpcServiceEnvoyGrpc(cluster_name="picker")),
        processing_mode=ext_proc.ProcessingMode(
            request_header_mode=send,
            response_header_mode=send,
            request_body_mode=full_duplex,
            response_body_mode=full_duplex,
            request_trailer_mode=send,
            response_trailer_mode=send,
        ),
        message_timeout=_UPLOAD_LIMIT,
        allow_content_length_header=True,  # else every body is re-sent chunked; the picker keeps it true
        response_attributes=[headers.UPSTREAM_ADDRESS],
        metadata_options=ext_proc.MetadataOptions(
            forwarding_namespaces=ext_proc.MetadataOptionsMetadataNamespaces(
                untyped=[headers.SUBSET_NAMESPACE]
            ),
            receiving_namespaces=ext_proc.MetadataOptionsMetadataNamespaces(untyped=[headers.OWN_NAMESPACE]),
        ),
    )


def _picker_cluster(gateway: Gateway) -> cluster.Cluster:
    picker = endpoint.LbEndpoint(
        endpoint=endpoint.Endpoint(address=_address("127.0.0.1", gateway.picker_port))
    )
    # The picker is on loopback with a self-signed certificate, so there is nothing to verify.
    secure = tls.UpstreamTlsContext(common_tls_context=tls.CommonTlsContext(alpn_protocols=["h2"]))
    socket = core.TransportSocket(name="envoy.transport_sockets.tls", typed_config=Packed.pack(secure))
    return cluster.Cluster(
        name="picker",
        type=cluster.ClusterDiscoveryType.STATIC,
        connect_timeout=timedelta(seconds=5),
        load_assignment=endpoint.ClusterLoadAssignment(
            cluster_name="picker", endpoints=[endpoint.LocalityLbEndpoints(lb_endpoints=[picker])]
        ),
        circuit_breakers=_circuit_breakers(),
        typed_extension_protocol_options=_protocol_options(
            upstreams.HttpProtocolOptionsExplicitHttpConfig(
                http2_protocol_options=core.Http2ProtocolOptions()
            )
        ),
        transport_socket=socket if gateway.picker_tls else None,
    )


def _admin_cluster(address: core.Address) -> cluster.Cluster:
    admin = endpoint.LbEndpoint(endpoint=endpoint.Endpoint(address=address))
    return cluster.Cluster(
        name="admin",
        type=cluster.ClusterDiscoveryType.STATIC,
        load_assignment=endpoint.ClusterLoadAssignment(
            cluster_name="admin", endpoints=[endpoint.LocalityLbEndpoints(lb_endpoints=[admin])]
        ),
    )


def _pods_cluster() -> cluster.Cluster:
    # The destination comes from metadata, which only the picker can set, and never from a header.
    destination = metadata.MetadataKey(
        key=headers.OWN_NAMESPACE, path=[metadata.MetadataKeyPathSegment(key=headers.ATTEMPT_KEYS[0])]
    )
    return cluster.Cluster(
        name="pods",
        type=cluster.ClusterDiscoveryType.ORIGINAL_DST,
        lb_policy=cluster.ClusterLbPolicy.CLUSTER_PROVIDED,
        original_dst_lb_config=cluster.ClusterOriginalDstLbConfig(metadata_key=destination),
        connect_timeout=timedelta(seconds=5),
        circuit_breakers=_circuit_breakers(),
        typed_extension_protocol_options=_protocol_options(
            upstreams.HttpProtocolOptionsExplicitHttpConfig(
                http_protocol_options=core.Http1ProtocolOptions()
            ),
            idle_timeout=_POD_IDLE_LIMIT,
        ),
    )


def _protocol_options(
    protocol: upstreams.HttpProtocolOptionsExplicitHttpConfig, idle_timeout: timedelta | None = None
) -> dict[str, Packed]:
    options = upstreams.HttpProtocolOptions(
        explicit_http_config=protocol,
        common_http_protocol_options=core.HttpProtocolOptions(idle_timeout=idle_timeout),
    )
    return {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": Packed.pack(options)}


def _circuit_breakers() -> cluster.CircuitBreakers:
    limit = MAX_CONCURRENT_REQUESTS
    return cluster.CircuitBreakers(
        thresholds=[
            cluster.CircuitBreakersThresholds(
                max_connections=limit, max_pending_requests=limit, max_requests=limit
            )
        ]
    )


def _address(host: str, port: int) -> core.Address:
    return core.Address(socket_address=core.SocketAddress(address=host, port_value=port))
