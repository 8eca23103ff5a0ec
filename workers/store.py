"""The application's data. It shares the bus's Redis only to keep the example small."""

import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis

from mcp_cluster import Mcp

NEXT_STATUS = {"placed": "packed", "packed": "shipped", "shipped": "delivered"}

_ORDERS = "shop:orders"
_LAST_ID = "shop:last-id"
# Changes the status only if nobody else has, and only of an order that exists.
_MOVE = """
local stored = redis.call('HGET', KEYS[1], ARGV[1])
if not stored then return 0 end
local order = cjson.decode(stored)
if order.status ~= ARGV[2] then return 0 end
order.status = ARGV[3]
redis.call('HSET', KEYS[1], ARGV[1], cjson.encode(order))
return 1
"""
_PLACE = """
local id = redis.call('INCR', KEYS[2])
redis.call('HSET', KEYS[1], id, cjson.encode({id = id, item = ARGV[1], status = 'placed'}))
return id
"""


@dataclass
class Order:
    id: int
    item: str
    status: str


class OrderStore:
    def __init__(self, redis: Any) -> None:
        self._redis = redis

    async def get(self, id: int) -> Order | None:
        stored = await self._redis.hget(_ORDERS, id)
        return Order(**json.loads(stored)) if stored else None

    async def after(self, id: int, limit: int) -> list[Order]:
        rows = await self._redis.hmget(_ORDERS, list(range(id + 1, id + 1 + limit)))
        return [Order(**json.loads(row)) for row in rows if row]

    async def latest(self, count: int) -> list[Order]:
        return await self.after(max(0, int(await self._redis.get(_LAST_ID) or 0) - count), count)

    async def place(self, item: str) -> Order:
        return Order(await self._redis.eval(_PLACE, 2, _ORDERS, _LAST_ID, item), item, "placed")

    async def move(self, order: Order, status: str) -> bool:
        return bool(await self._redis.eval(_MOVE, 1, _ORDERS, order.id, order.status, status))


async def open_store() -> AsyncIterator[OrderStore]:
    url = os.environ.get("SHOP_REDIS_URL") or Mcp.settings.redis_url or ""
    async with Redis.from_pool(BlockingConnectionPool.from_url(url)) as redis:
        yield OrderStore(redis)
