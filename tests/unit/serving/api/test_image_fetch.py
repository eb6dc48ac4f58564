"""Which addresses `allowedHosts` lets through. Nothing here opens a connection."""

import asyncio

import pytest
from yarl import URL

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.api.image_fetch import _resolver_for, is_public


async def is_allowed(url, entry):
    try:
        _resolver_for(URL(url), [entry])
    except RequestError:
        return False
    return True


@pytest.mark.parametrize(
    ("entry", "url", "expected"),
    [
        ("cdn.example.com", "https://CDN.example.com./a.png", True),
        ("cdn.example.com", "http://cdn.example.com:8080/", False),
        ("cdn.example.com", "https://cdn.example.com.example.net/", False),
        ("cdn.example.com", "https://cdn.example.com@example.net/", False),
        ("cdn.example.com", "ftp://cdn.example.com/", False),
        ("minio:9000", "http://minio:9000/", True),
        ("minio:9000", "http://minio/", False),
        ("*.example.com", "https://a.b.example.com/", True),
        ("*.example.com", "https://example.com/", False),
        ("*.example.com", "https://badexample.com/", False),
        ("[::1]:9000", "http://[::1]:9000/", True),
        ("*", "https://example.com/", True),
        ("*", "https://example.com:6443/", False),
        ("*", "http://10.0.0.1/", False),
        ("*", "http://[::ffff:10.0.0.1]/", False),
    ],
)
def test_entry_allows_exactly_the_hosts_that_it_names(entry, url, expected):
    assert asyncio.run(is_allowed(url, entry)) == expected


def test_addresses_inside_a_cluster_or_a_node_are_not_public():
    inside = ["127.0.0.1", "0.0.0.0", "169.254.1.1", "100.64.0.1", "224.0.0.1", "::1", "fd00::1", "64:ff9b::a00:1"]
    assert [address for address in inside if is_public(address)] == []
    assert is_public("93.184.215.14")


def test_any_host_does_not_include_a_name_that_leads_inside():
    async def resolve():
        await _resolver_for(URL("http://localhost/"), ["*"]).resolve("localhost")

    with pytest.raises(RequestError, match="allowedHosts"):
        asyncio.run(resolve())
