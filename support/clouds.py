"""The test server as Bedrock and Vertex: their paths, and their checks of who is calling.

botocore checks each of Bedrock's signatures. All the credentials are made up.
"""

import re
from urllib.parse import unquote

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from support.provider_server import PATHS, ProviderServer
from support.refusals import require

REGION = "eu-west-1"
PLACE = "/v1/projects/shop/locations/eu"
CLAUDE_ON_VERTEX = re.compile(
    rf"{PLACE}/publishers/anthropic/models/([^/:]+):(rawPredict|streamRawPredict)"
)


class Bedrock(ProviderServer):
    key = "bedrock-api-key"

    def __init__(self, respond=None):
        super().__init__(respond)
        #: The secret and the session token of each access key.
        self.secrets = {"AKIA1": ("first-secret", "first-session-token")}

    def protocol_at(self, path):
        prefix = "/anthropic" if "messages" in path else "/openai"
        return PATHS.get(path.partition("?")[0].removeprefix(prefix))

    def check(self, request):
        given = request.headers["authorization"] or ""
        require(given, "Missing Authentication Token", "authentication_error", 401)
        if given != f"Bearer {self.key}":
            self._check_signature(request, given)
        model = request.body["model"]
        is_served = re.fullmatch(r"(anthropic|openai|qwen)\.[^:]+", model)
        is_gpt = model.startswith("openai.gpt-5")
        is_served = is_served and is_gpt == request.path.startswith("/openai")
        require(is_served, f"The model '{model}' does not exist", "not_found_error", 404)
        super().check(request)

    def _check_signature(self, request, given):
        parts = re.fullmatch(
            r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)", given
        )
        require(parts and parts[1] in self.secrets, "Invalid security token.", None, 403)
        secret, token = self.secrets[parts[1]]
        headers = {name: request.headers[name] for name in parts[3].split(";")}
        signed = AWSRequest("POST", self.url + request.path, headers, request.raw)
        signed.context["timestamp"] = headers["x-amz-date"]
        auth = SigV4Auth(Credentials(parts[1], secret, token), "bedrock-mantle", REGION)
        canonical = auth.canonical_request(signed)
        expected = auth.signature(auth.string_to_sign(signed, canonical), signed)
        found = (parts[2], parts[4], headers.get("x-amz-security-token"))
        require(
            found == (auth.credential_scope(signed), expected, token) and "host" in headers,
            f"The signature does not match. The canonical string should have been '{canonical}'",
            None,
            403,
        )


class Vertex(ProviderServer):
    def __init__(self, respond=None):
        super().__init__(respond)
        self.tokens = {"token-1"}

    def protocol_at(self, path):
        if CLAUDE_ON_VERTEX.fullmatch(path):
            return "anthropic"
        return "openai" if path == f"{PLACE}/endpoints/openapi/chat/completions" else None

    def check(self, request):
        token = (request.headers["authorization"] or "").removeprefix("Bearer ")
        require(token in self.tokens, "Invalid authentication credentials.", None, 401)
        body = dict(request.body)
        if claude := CLAUDE_ON_VERTEX.fullmatch(request.path):
            require("model" not in body, "model: Extra inputs are not permitted")
            require(body.pop("anthropic_version", None), "anthropic_version: Field required")
            streams = claude[2] == "streamRawPredict"
            require(streams == body.get("stream", False), "stream does not fit the method.")
            body["model"] = unquote(claude[1])
        else:
            require("/" in body["model"], "Malformed publisher model: expected 'publisher/model'.")
        headers = {"anthropic-version": "in the body", "x-api-key": None, "authorization": None}
        self.rules.check(request.protocol, headers, body)
