"""Schemathesis draws bodies from the routes' own types. OUTRIDER_FUZZ_EXAMPLES draws more."""

import os

import hypothesis
import msgspec
import pytest
import schemathesis

from outrider.server import protocol
from outrider.server.routes import GENERATING
from support.threaded import threaded_server

BODIES = {path: route.body for path, route in GENERATING.items()} | {
    "/v1/messages/count_tokens": protocol.MessagesBody,
    "/tokenize": protocol.TokenizeBody,
    "/detokenize": protocol.DetokenizeBody,
}
SOUND = {"prompt": "a", "input": "a", "tokens": [1], "max_tokens": 2}
SOUND |= {"messages": [{"role": "user", "content": "a"}]}


@pytest.fixture(scope="module")
def server(llama):
    with threaded_server(llama, {"max_model_len": 128}) as running:
        yield running


def bodies_for(path):
    reference = "#/components/schemas/{name}"
    [body], schemas = msgspec.json.schema_components([BODIES[path]], ref_template=reference)
    operation = {
        "requestBody": {"required": True, "content": {"application/json": {"schema": body}}}
    }
    described = {"openapi": "3.1.0", "info": {"title": "Outrider", "version": "1"}}
    described |= {"paths": {path: {"post": operation}}, "components": {"schemas": schemas}}
    return schemathesis.openapi.from_dict(described)[path]["POST"].as_strategy()


@pytest.mark.parametrize("path", BODIES)
def test_no_body_is_the_servers_fault(server, path):
    statuses, sound = (
        set(),
        {k: v for k, v in SOUND.items() if (k, path) != ("prompt", "/v1/responses")},
    )

    @hypothesis.settings(
        max_examples=int(os.environ.get("OUTRIDER_FUZZ_EXAMPLES", "12")),
        derandomize=True,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(bodies_for(path))
    def send(case):
        # A whole body is nearly always refused at its first field, so each is also sent alone.
        for body in (case.body, *(sound | {key: value} for key, value in case.body.items())):
            with server.open(path, body) as response:
                assert response.status < 500, (response.read(), body)
                response.read()
                statuses.add(response.status)

    send()
    assert 200 in statuses and server.call("/health")[0] == 200
