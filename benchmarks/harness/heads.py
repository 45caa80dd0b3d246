"""The headers that browsers send and proxies add: each a text, or a function that draws one.

A header that is drawn as None is left out. load.lua fills in the marks, so no value comes twice.
"""

ORIGIN = "https://app.example.com"


def _hex(digits, form="{}"):
    return lambda rng: form.format(f"{rng.getrandbits(4 * digits - 40):0{digits - 10}x}@@@@@@@@@@")


def _sometimes(share, value):
    return lambda rng: (value(rng) if callable(value) else value) if rng.random() < share else None


def _agent(rng):
    system = rng.choice(["X11; Linux x86_64", "Windows NT 10.0; Win64; x64", "Linux; Android 15"])
    release = f"{rng.randrange(120, 157)}.0.{rng.randrange(30)}.0"
    return f"Mozilla/5.0 ({system}) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/{release}"


def _cookies(rng):
    count = rng.randrange(1, 12)
    return "; ".join(f"c{n}={rng.randbytes(rng.randrange(4, 60)).hex()}" for n in range(count))


BROWSER = {
    "Connection": "keep-alive",
    "sec-ch-ua-platform": '"Linux"',
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/156.0.0.0",
    "sec-ch-ua": '"Chromium";v="156", "Not_A Brand";v="24"',
    "sec-ch-ua-mobile": "?0",
    "Accept": "*/*",
    "Origin": ORIGIN,
    "Sec-Fetch-Site": "cross-site",
    "Sec-Fetch-Mode": "cors",
    "Referer": f"{ORIGIN}/",
    "Accept-Encoding": "gzip, deflate, br, zstd",
    "Accept-Language": "en-US,en;q=0.9",
}
MANY_BROWSERS = BROWSER | {
    "User-Agent": _agent,
    "sec-ch-ua-mobile": _sometimes(0.7, "?0"),
    "Referer": _sometimes(0.9, _hex(16, ORIGIN + "/page/{}")),
    "Cookie": _sometimes(0.6, _cookies),
    "DNT": _sometimes(0.1, "1"),
    "Priority": _sometimes(0.5, "u=1, i"),
    "traceparent": _sometimes(0.3, _hex(32, "00-{}-00f067aa0ba902b7-01")),
}
AWS = {
    "X-Forwarded-For": "@address@",
    "X-Forwarded-Proto": "https",
    "X-Forwarded-Port": "443",
    "X-Amzn-Trace-Id": _hex(24, "Root=1-6b38c0de-{}"),
}
ENVOY = {
    "user-agent": _agent,
    "x-forwarded-for": "@address@",
    "x-forwarded-proto": "https",
    "x-request-id": _hex(32),
    "x-envoy-expected-rq-timeout-ms": "15000",
    "traceparent": _hex(32, "00-{}-00f067aa0ba902b7-01"),
}
CLOUDFLARE = {
    "X-Forwarded-For": "@address@",
    "X-Forwarded-Proto": "https",
    "CF-RAY": _hex(16, "{}-AMS"),
    "CF-IPCountry": lambda rng: rng.choice(["NL", "US", "DE", "BR", "IN"]),
    "CF-Visitor": '{"scheme":"https"}',
    "CF-Connecting-IP": lambda rng: ".".join(map(str, rng.randbytes(4))),
    "CDN-Loop": "cloudflare; loops=1",
}
