"""Sending requests so that they can share a batch."""

import asyncio


def together(runtime, model, *requests):
    """Each request is its inputs and the outputs that it wants. A failure is returned."""

    async def run():
        calls = (runtime.ainfer(model, inputs, outputs=outputs) for inputs, outputs in requests)
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(run())
