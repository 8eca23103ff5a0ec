"""The warehouse: `python -m workers.job`. It changes orders, and then says so."""

import asyncio
import random
import signal
from contextlib import asynccontextmanager, suppress

from redis import RedisError

from mcp_cluster import Mcp, PublishError
from workers.servers import BOARD_SIZE, OrdersServer, announce
from workers.store import NEXT_STATUS, Order, OrderStore, open_store

ITEMS = ("kettle", "desk lamp", "rain jacket", "chess set", "tent", "cast-iron pan")
OPEN_ORDERS = 3


async def work_once(store: OrderStore) -> tuple[Order, bool]:
    """The order that has changed, and whether it is new."""
    waiting = [order for order in await store.latest(BOARD_SIZE) if order.status in NEXT_STATUS]
    if len(waiting) < OPEN_ORDERS:
        return await store.place(random.choice(ITEMS)), True
    order = random.choice(waiting)
    await store.move(order, NEXT_STATUS[order.status])
    return order, False


async def main() -> None:
    changed: tuple[Order, bool] | None = None
    async with asynccontextmanager(open_store)() as store:
        while True:
            try:
                # A change whose publish failed is published again before any more work is done.
                changed = changed or await work_once(store)
                order, is_new = changed
                async with Mcp.batch():
                    await announce(order)
                    if is_new:
                        await Mcp.resourcesChanged(OrdersServer)
                changed = None
            except (PublishError, RedisError) as error:
                print(f"Trying again: {error}", flush=True)
            await asyncio.sleep(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        asyncio.run(main())
