"""tokenway picker"""

import os
from pathlib import Path
from typing import Any

import click
import uvloop

from picker.errors import StartupError
from picker.extproc.uploads import DEFAULT_MAX_BODY_BYTES, DEFAULT_MAX_BUFFERED_BYTES
from picker.latency.features import FeatureSet
from picker.load.ledger import LeaseLimits
from picker.pool.address import EndpointsError
from picker.pool.discovery import Discovery, FileDiscovery, ListDiscovery
from picker.pool.endpoints_file import parse_endpoint_list
from picker.pool.scraper import ScrapeSettings
from picker.routing.policies import DEFAULT_POLICY, POLICIES
from picker.service import Listeners, Picker, PickerSettings
from workbench.logs import log_options
from workbench.options import PORT, ByteSize, Duration, host_option, option, switch

_PATH = click.Path(path_type=Path)


@click.command("picker")
@option("--endpoints", metavar="H:P,H:P", help="The model servers.")
@option("--endpoints-file", type=_PATH, help="A file that lists the model servers; watched for changes.")
@host_option
@option("--grpc-port", type=PORT, default=9002, help="The ext-proc port.")
@option("--grpc-health-port", type=PORT, default=9003, help="gRPC health, without TLS.")
@option("--metrics-port", type=PORT, default=9090, help="Prometheus metrics.")
@switch("--secure-serving", default=True, help="TLS on the ext-proc port.")
@option("--cert-path", type=_PATH, help="A folder with tls.crt and tls.key.  [default: self-signed]")
@option("--policy", type=click.Choice(list(POLICIES)), default=DEFAULT_POLICY, help="How to pick.")
@switch("--filter-by-model", default=True, help="Route only to pods that list the request's model.")
@switch("--latency-predictor", default=True, help="Learn latencies, and route by SLO headers.")
@option("--request-ttl", type=Duration(), default="5m", help="Load with no sign of life is taken off.")
@option("--request-max-age", type=Duration(), default="1h", help="Any load this old is taken off.")
@option("--refresh-metrics-interval", type=Duration(), help="Between scrapes of a pod.  [default: 200ms]")
@option("--metrics-staleness-threshold", type=Duration(), default="2s", help="Older scrapes are ignored.")
@option("--model-server-api-key", help="Sent to pods that guard /v1/models or /metrics.")
@option(
    "--max-body-size", type=ByteSize(), default=f"{DEFAULT_MAX_BODY_BYTES >> 20}Mi", help="Of one request."
)
@option(
    "--max-buffered-size",
    type=ByteSize(),
    default=f"{DEFAULT_MAX_BUFFERED_BYTES >> 20}Mi",
    help="Of all request bodies held at once.",
)
@option(
    "--drain-timeout", type=Duration(allow_zero=True), default="30s", help="For open requests, at SIGTERM."
)
@log_options
def command(**flags: Any) -> None:
    """Run the endpoint picker, an ext-proc server for Envoy."""
    policy = POLICIES[flags["policy"]]()
    flags["refresh_metrics_interval"] = flags["refresh_metrics_interval"] or policy.scrape_interval_seconds
    discovery, settings = _discovery(flags), _settings(flags)

    async def serve() -> None:
        await Picker(settings, discovery, policy).run()

    try:
        uvloop.run(serve())
    except StartupError as error:
        raise click.ClickException(str(error)) from None


def _discovery(flags: dict[str, Any]) -> Discovery:
    if (flags["endpoints"] is None) == (flags["endpoints_file"] is None):
        raise click.UsageError("give exactly one of --endpoints and --endpoints-file")
    if flags["endpoints_file"] is not None:
        return FileDiscovery(flags["endpoints_file"])
    try:
        return ListDiscovery(parse_endpoint_list(flags["endpoints"]))
    except EndpointsError as error:
        raise click.UsageError(f"--endpoints: {error}") from None


def _settings(flags: dict[str, Any]) -> PickerSettings:
    if flags["max_buffered_size"] < flags["max_body_size"]:
        raise click.UsageError("--max-buffered-size must be at least --max-body-size")
    if flags["cert_path"] and not flags["secure_serving"]:
        raise click.UsageError("--cert-path has no use with --secure-serving=false")
    api_key = (flags["model_server_api_key"] or "").strip()  # a Secret often ends in a newline
    if not (api_key.isascii() and api_key.isprintable()):
        raise click.UsageError("--model-server-api-key must be printable ASCII")
    return PickerSettings(
        listeners=Listeners(
            host=flags["host"],
            grpc_port=flags["grpc_port"],
            health_port=flags["grpc_health_port"],
            metrics_port=flags["metrics_port"],
            secure=flags["secure_serving"],
            cert_path=flags["cert_path"],
        ),
        leases=LeaseLimits(flags["request_ttl"], flags["request_max_age"]),
        scraping=ScrapeSettings(flags["refresh_metrics_interval"], api_key or None),
        stale_after_seconds=flags["metrics_staleness_threshold"],
        max_body_bytes=flags["max_body_size"],
        max_buffered_bytes=flags["max_buffered_size"],
        filter_by_model=flags["filter_by_model"],
        drain_seconds=flags["drain_timeout"],
        predictor_features=_predictor_features() if flags["latency_predictor"] else None,
    )


def _predictor_features() -> FeatureSet:
    try:
        return FeatureSet.from_environment(os.environ)
    except StartupError as error:
        raise click.UsageError(str(error)) from None
