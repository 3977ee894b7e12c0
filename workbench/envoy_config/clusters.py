"""What Envoy connects to: pickers, pods and its own admin port."""

import ipaddress
from collections.abc import Sequence
from datetime import timedelta

from envoy_data_plane.envoy.config.cluster import v3 as cluster
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.config.endpoint import v3 as endpoint
from envoy_data_plane.envoy.extensions.clusters.composite import v3 as composite
from envoy_data_plane.envoy.extensions.transport_sockets.tls import v3 as tls
from envoy_data_plane.envoy.extensions.upstreams.http import v3 as upstreams
from envoy_data_plane.envoy.type import v3 as types
from envoy_data_plane.envoy.type.metadata import v3 as metadata
from envoy_data_plane.google.protobuf import Any as Packed

from picker.extproc import headers
from workbench.envoy_config.gateway import Address, Gateway, socket_address

PICKERS, PICKED, ANY_POD, ADMIN = "picker", "pods", "any-pod", "admin"
# Every request holds a gRPC stream, and Envoy's default of 1,024 would fail the rest with 500.
MAX_CONCURRENT_REQUESTS = 40_000
# Shorter than vLLM's keep-alive of five seconds, so a connection is never reused as the pod closes it.
_POD_IDLE_LIMIT = timedelta(seconds=4)
_CONNECT_LIMIT = timedelta(seconds=5)
_CHECK_INTERVAL = timedelta(milliseconds=500)


def pickers(gateway: Gateway) -> cluster.Cluster:
    result = _listed(PICKERS, [Address("127.0.0.1", gateway.picker_port), *gateway.other_pickers])
    result.circuit_breakers = _circuit_breakers()
    result.typed_extension_protocol_options = _protocol_options(
        upstreams.HttpProtocolOptionsExplicitHttpConfig(http2_protocol_options=core.Http2ProtocolOptions())
    )
    if gateway.picker_tls:
        # A picker's certificate is self-signed, so there is nothing to verify.
        secure = tls.UpstreamTlsContext(common_tls_context=tls.CommonTlsContext(alpn_protocols=["h2"]))
        result.transport_socket = core.TransportSocket(
            name="envoy.transport_sockets.tls", typed_config=Packed.pack(secure)
        )
    # With nowhere else to go, a failed check could only turn away requests that might have been served.
    if gateway.other_pickers or gateway.fail_open_to:
        result.health_checks = [_picker_check()]
        # In a panic Envoy would go on trying dead pickers, and in full duplex that is too late to fail open.
        result.common_lb_config = cluster.ClusterCommonLbConfig(
            healthy_panic_threshold=types.Percent(value=0)
        )
    return result


def picked_pods() -> list[cluster.Cluster]:
    """An ORIGINAL_DST cluster would retry the same pod, so each attempt has a cluster of its own."""
    attempts = [_attempt(key) for key in headers.ATTEMPT_KEYS]
    order = composite.ClusterConfig(
        clusters=[composite.ClusterConfigClusterEntry(name=each.name) for each in attempts]
    )
    in_turn = cluster.Cluster(
        name=PICKED,
        cluster_type=cluster.ClusterCustomClusterType(
            name="envoy.clusters.composite", typed_config=Packed.pack(order)
        ),
        lb_policy=cluster.ClusterLbPolicy.CLUSTER_PROVIDED,
        circuit_breakers=_circuit_breakers(),
    )
    return [*attempts, in_turn]


def any_pod(addresses: Sequence[Address]) -> cluster.Cluster:
    result = _listed(ANY_POD, addresses)
    # In turn, and ejecting those that fail: a dead pod would have the fewest requests.
    result.lb_policy = cluster.ClusterLbPolicy.ROUND_ROBIN
    result.outlier_detection = cluster.OutlierDetection(consecutive_5xx=3, max_ejection_percent=50)
    result.circuit_breakers = _circuit_breakers()
    result.typed_extension_protocol_options = _pod_protocol()
    result.wait_for_warm_on_init = False  # a slow DNS must not keep Envoy from starting
    return result


def admin(address: Address) -> cluster.Cluster:
    return _listed(ADMIN, [address])


def _attempt(key: str) -> cluster.Cluster:
    # The destination comes from metadata, which only the picker can set, and never from a header.
    destination = metadata.MetadataKey(
        key=headers.OWN_NAMESPACE, path=[metadata.MetadataKeyPathSegment(key=key)]
    )
    return cluster.Cluster(
        name=f"{key}-pod",
        type=cluster.ClusterDiscoveryType.ORIGINAL_DST,
        lb_policy=cluster.ClusterLbPolicy.CLUSTER_PROVIDED,
        original_dst_lb_config=cluster.ClusterOriginalDstLbConfig(metadata_key=destination),
        connect_timeout=_CONNECT_LIMIT,
        circuit_breakers=_circuit_breakers(),
        typed_extension_protocol_options=_pod_protocol(),
    )


def _listed(name: str, addresses: Sequence[Address]) -> cluster.Cluster:
    """A host name stands for all its addresses."""
    members = [
        endpoint.LbEndpoint(endpoint=endpoint.Endpoint(address=socket_address(*each))) for each in addresses
    ]
    kinds = cluster.ClusterDiscoveryType
    return cluster.Cluster(
        name=name,
        type=kinds.STATIC if all(_is_ip(host) for host, _ in addresses) else kinds.STRICT_DNS,
        connect_timeout=_CONNECT_LIMIT,
        load_assignment=endpoint.ClusterLoadAssignment(
            cluster_name=name, endpoints=[endpoint.LocalityLbEndpoints(lb_endpoints=members)]
        ),
    )


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _picker_check() -> core.HealthCheck:
    return core.HealthCheck(
        grpc_health_check=core.HealthCheckGrpcHealthCheck(service_name="readiness"),
        interval=_CHECK_INTERVAL,
        no_traffic_interval=_CHECK_INTERVAL,  # a minute by default
        timeout=timedelta(seconds=5),  # patient with a busy picker; a dead one refuses at once
        unhealthy_threshold=1,
        healthy_threshold=1,
    )


def _pod_protocol() -> dict[str, Packed]:
    http1 = upstreams.HttpProtocolOptionsExplicitHttpConfig(http_protocol_options=core.Http1ProtocolOptions())
    return _protocol_options(http1, idle_timeout=_POD_IDLE_LIMIT)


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
                max_connections=limit, max_pending_requests=limit, max_requests=limit, max_retries=limit
            )
        ]
    )
