"""What someone who changes only the picker's image relies on."""

import asyncio
import signal
import ssl

import aiohttp
import pytest
from cryptography import x509

from picker.extproc.tls import self_signed_key_pair
from tests.end_to_end.conftest import token_prompt
from tests.end_to_end.scripted_pod import MODEL
from tests.waiting import eventually
from workbench import stack
from workbench.processes import free_port

UPSTREAM_CONFIG = """
apiVersion: inference.networking.x-k8s.io/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: queue-scorer
- type: prefix-cache-scorer
"""


async def test_upstream_flags_are_taken_in_their_go_spellings(rig):
    await rig.start(
        *("--zap-encoder", "json", "--v", "1", "-v=4", "--config-text", UPSTREAM_CONFIG),
        *("--tracing=false", "--metrics-endpoint-auth=false", "--health-checking", "--enable-pprof"),
        *("--total-queued-requests-metric", "sglang:num_queue_reqs", "--lora-info-metric", ""),
        *("--model-server-metrics-path=/metrics", "--model-server-metrics-https-insecure-skip-verify"),
    )
    sent, call = await rig.hold(token_prompt(10))
    await eventually(lambda: rig.metric("endpoint_running_requests"), 1)
    await call.reply({})
    assert (await sent).status == 200
    await eventually(lambda: "request ended" in rig.logs())
    warned = [line for line in rig.logs().splitlines() if "flag has no effect" in line]
    assert ["--enable-pprof" in warned[0], "--total-queued" in warned[1], len(warned)] == [True, True, 2]


async def test_the_series_of_upstreams_dashboards_exist(rig):
    await rig.start()
    for status in (200, 500):
        sent, call = await rig.hold(token_prompt(10))
        await call.reply({"usage": {"prompt_tokens": 10, "completion_tokens": 4}}, status)
        await (await sent).read()
    samples = {each.name: each for each in await rig.samples()}
    models = {"model_name": MODEL, "target_model_name": MODEL}
    for name, labels, value in (
        ("inference_objective_request_total", {**models, "priority": "0"}, 2),
        ("inference_objective_request_error_total", {**models, "error_code": "ModelServerError"}, 1),
        ("inference_objective_request_duration_seconds_count", models, 1),
        ("inference_objective_request_sizes_sum", models, len(call.body)),
        ("inference_objective_response_sizes_count", models, 1),
        ("inference_objective_input_tokens_sum", models, 10),
        ("inference_objective_output_tokens_sum", models, 4),
        ("inference_pool_ready_pods", {"name": "tokenway"}, 1),
        ("inference_pool_average_queue_size", {"name": "tokenway"}, 0),
        ("inference_pool_average_kv_cache_utilization", {"name": "tokenway"}, 0),
        ("inference_pool_per_pod_queue_size", {"name": "tokenway", "model_server_pod": call.pod.address}, 0),
    ):
        assert (samples[name].labels, samples[name].value) == (labels, value), name


def write_pair(folder):
    pair = self_signed_key_pair()
    (folder / "tls.key").write_bytes(pair.key_pem)
    (folder / "tls.crt").write_bytes(pair.certificate_pem)
    return x509.load_pem_x509_certificate(pair.certificate_pem)


def unverified():
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


async def test_a_renewed_certificate_is_served_and_a_broken_one_is_not(rig):
    async def served():
        context = unverified()
        context.set_alpn_protocols(["h2"])
        _, writer = await asyncio.open_connection("127.0.0.1", rig.ports.grpc, ssl=context)
        der = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        writer.transport.abort()
        return x509.load_der_x509_certificate(der)

    first = write_pair(rig.folder)
    await rig.start("--cert-path", rig.folder, "--enable-cert-reload")
    assert await served() == first
    (rig.folder / "tls.crt").write_text("half a certificate")
    assert await served() == first
    second = write_pair(rig.folder)
    await eventually(served, second)
    assert (await rig.hold(token_prompt(10)))[1].pod is rig.pods[0]


async def test_metrics_can_require_a_client_certificate(rig):
    write_pair(rig.folder)
    port, certificate = free_port(), rig.folder / "tls.crt"
    rig.list_endpoints([])
    flags = ["--grpc-port", free_port(), "--grpc-health-port", free_port(), "--metrics-port", port]
    flags += ["--metrics-cert-dir", rig.folder, "--metrics-client-ca-file", certificate]
    rig.processes.start(
        "picker", stack.tokenway_command("picker", "--endpoints-file", rig.endpoints_file, *flags)
    )
    await eventually(lambda: "listening" in rig.logs())
    with pytest.raises(aiohttp.ClientError):
        await rig.session.get(f"https://127.0.0.1:{port}/metrics", ssl=unverified())
    known = unverified()
    known.load_cert_chain(certificate, rig.folder / "tls.key")
    async with rig.session.get(f"https://127.0.0.1:{port}/metrics", ssl=known) as response:
        assert "tokenway_ready_endpoints" in await response.text()


async def test_a_terminating_picker_takes_requests_until_gateways_have_noticed(rig):
    await rig.start("--drain-delay", "2m", "--drain-timeout", "3m")
    picker = rig.processes.running["picker"]
    picker.send_signal(signal.SIGTERM)
    await eventually(lambda: "draining" in rig.logs())
    sent, call = await rig.hold(token_prompt(10))
    await call.reply({})
    assert (await sent).status == 200
    picker.send_signal(signal.SIGTERM)
    await eventually(picker.poll, 0)
