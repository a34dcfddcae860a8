from pb_runtime.server.http.exchange import HttpExchange


async def overview(exchange: HttpExchange) -> None:
    raise NotImplementedError
