"""Keeps requests that end in trailers away from the retry policy.

Envoy's router and ext-proc share a buffer, so a body that is kept for a retry is sent again before its
trailers. The picker sets content-length unless trailers follow, and a route tells the two apart by that.
"""

from envoy_data_plane.envoy.config.common.mutation_rules import v3 as rules
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.config.route import v3 as route
from envoy_data_plane.envoy.extensions.http.early_header_mutation.header_mutation import v3 as early
from envoy_data_plane.envoy.type.matcher import v3 as matcher
from envoy_data_plane.google.protobuf import Any as Packed

_LENGTH, _SCRATCH = "content-length", "x-tokenway-length"


def may_end_in_trailers() -> list[route.HeaderMatcher]:
    """Holds once the picker has answered."""
    return [
        route.HeaderMatcher(name=_LENGTH, present_match=True, invert_match=True),
        route.HeaderMatcher(
            name=":method", string_match=matcher.StringMatcher(exact="GET"), invert_match=True
        ),
    ]


def drop_http2_length() -> core.TypedExtensionConfig:
    """Only HTTP/2 can bring both a length and trailers. A header that comes out empty is not added."""
    steps = [
        rules.HeaderMutation(remove=_SCRATCH),
        _add(_SCRATCH, f"%CEL(request.protocol == 'HTTP/2' ? '' : request.headers['{_LENGTH}'])%"),
        rules.HeaderMutation(remove=_LENGTH),
        _add(_LENGTH, f"%REQ({_SCRATCH})%"),
        rules.HeaderMutation(remove=_SCRATCH),
    ]
    return core.TypedExtensionConfig(
        name="envoy.http.early_header_mutation.header_mutation",
        typed_config=Packed.pack(early.HeaderMutation(mutations=steps)),
    )


def _add(name: str, value: str) -> rules.HeaderMutation:
    return rules.HeaderMutation(append=core.HeaderValueOption(header=core.HeaderValue(key=name, value=value)))
