"""The cache screen, on a server whose requests reach it through the ring and the recorder."""

import httpx


async def test_hits_and_evictions_by_tenant(console, launch_engine, fast_cost):
    engine = launch_engine(simulate=fast_cost, kv_tokens=2048)
    async with console(engine.url) as operator, httpx.AsyncClient() as client:
        await operator.sees("rec 1")
        for turn in range(8):
            for user, prompt in (
                ("agent", [7] * 801),
                ("agent", [7] * 801),
                ("[b]", [turn + 9] * 2030),
            ):
                body = {"prompt": prompt, "max_tokens": 1, "user": user}
                (await client.post(f"{engine.url}/v1/completions", json=body)).raise_for_status()
        await operator.press("c", then="in 24 requests")
        await operator.sees(r"agent +12.8k +51% +6.4% +43%[\s\S]*Hit rate by pool size")
        await operator.sees(r"tokens\W+of\W+\[b\]\W+pushed")
        await operator.press("escape")
        await operator.loses("Prefix cache")
