import asyncio

import aiohttp
import pytest

from tests.servers import Fault
from webdataset_builder._storage.pump import body_of


def test_bytes_that_came_before_a_drop_are_kept(http):
    (url,) = http.put(bytes(9000))
    http.server.script(Fault(cut=5000))
    pieces = []

    async def read_late():
        async with aiohttp.ClientSession() as session, session.get(url) as response:
            while not response.content.exception():
                await asyncio.sleep(0.001)
            async for piece in body_of(response.content):
                pieces.append(piece)

    with pytest.raises(aiohttp.ClientPayloadError):
        asyncio.run(read_late())
    assert b"".join(pieces) == bytes(5000)
