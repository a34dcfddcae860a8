from pb_runtime.server.http.exchange import HttpExchange


async def profile(exchange: HttpExchange, model: str) -> None:
    raise NotImplementedError
