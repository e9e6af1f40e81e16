"""How the test server's rules refuse a request."""


class Refusal(Exception):
    def __init__(self, message, code="invalid_request_error", status=400):
        self.message, self.code, self.status = message, code, status


def require(condition, message, code="invalid_request_error", status=400):
    if not condition:
        raise Refusal(message, code, status)
