"""The public routes and keys. Later releases may add to these, and may take nothing away."""

from tests.engine_bridge.calls import refusal, stream_events

ROUTES = """
    POST /v1/completions, POST /v1/chat/completions, GET /v1/models, POST /tokenize,
    POST /detokenize, GET /health, GET /metrics, GET /status, GET /policy, POST /policy,
    GET /prefill_fairness, POST /prefill_fairness, GET /telemetry, POST /reset_prefix_cache,
    POST /lease, DELETE /lease
"""
KEYS = {
    "status": """boot_id version started_unix time last_seq model device dtype kernels simulated
        notices idle running waiting held oldest_wait_s drain_estimate_s kv_used_blocks
        kv_total_blocks kv_block_tokens kv_block_bytes kv_groups max_model_len vocab_size options
        ceilings policy policy_version replicas gpus lease""",
    "replica": """replica up error policy_version idle running waiting oldest_wait_s
        drain_estimate_s kv_used_blocks kv_total_blocks kv_groups fairness""",
    "switch": "applied config policy_version",
    "policy": """chunk max_num_seqs prefill_compute_share prefill_schedule_interval decode_priority
        stretch admission overlap prefix_caching""",
    "fairness": """prefill_compute_share effective_prefill_compute_share decode_pressure
        prefill_pressure local_prefill_backlog_tokens""",
    "lease": "holder expired restore inherited_from",
    "page": "boot_id events next dropped",
    "step event": """type seq time step replica started_at duration_ms schedule_ms execute_ms
        decode_reqs decode_context_tokens prefill_reqs prefill_tokens output_tokens cached_tokens
        recomputed_tokens waiting running kv_used_blocks kv_group_blocks retracted contended
        prefill_budget reason policy_version prefills target_share memory_bytes decode_tokens""",
    "prefill": "request_id start tokens",
    "request event": """type seq time phase request_id client_id replica step prompt_tokens
        output_tokens cached_tokens max_tokens outcome error prompt_hash output_hash""",
    "policy event": "type seq time before after policy_version",
    "completion": "id object created model choices usage",
    "choice": "index text logprobs finish_reason token_ids prompt_token_ids",
    "chat choice": "index message logprobs finish_reason",
    "chat chunk": "index delta logprobs finish_reason",
    "usage": "prompt_tokens completion_tokens total_tokens prompt_tokens_details",
    "model": "id object created owned_by max_model_len",
    "tokenize": "count max_model_len tokens",
    "detokenize": "prompt",
}
METRICS = """
    vllm:num_requests_running vllm:num_requests_waiting vllm:kv_cache_usage_perc
    vllm:cache_config_info vllm:prompt_tokens_total vllm:generation_tokens_total
    vllm:num_preemptions_total vllm:prefix_cache_queries_total vllm:prefix_cache_hits_total
    vllm:request_success_total vllm:time_to_first_token_seconds vllm:inter_token_latency_seconds
    vllm:request_time_per_output_token_seconds vllm:e2e_request_latency_seconds
    vllm:request_queue_time_seconds vllm:request_prefill_time_seconds
    vllm:request_decode_time_seconds vllm:request_inference_time_seconds vllm:request_prompt_tokens
    vllm:request_generation_tokens vllm:request_params_max_tokens vllm:iteration_tokens_total
    stepdeck:replica_up stepdeck:policy_version stepdeck:prefill_compute_share
    stepdeck:decode_pressure stepdeck:prefill_pressure stepdeck:prefill_backlog_tokens
    stepdeck:compute_seconds_total stepdeck:requests_rejected_total
"""


def test_the_routes(engine):
    for route in ROUTES.split(","):
        assert engine.http.request(*route.split(), json={}).status_code in (200, 400, 422), route
    refusal(engine.get("/nothing"), 404)
    refusal(engine.get("/v1/completions"), 405)


def test_the_keys(engine):
    switch = engine.post("/policy", json={}).json()
    completion = engine.complete(return_token_ids=True).json()
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    chunks = stream_events(engine.post("/v1/chat/completions", json=chat | {"stream": True}).text)
    status, page = engine.get("/status").json(), engine.get("/telemetry").json()
    events = {f"{event['type']} event": event for event in reversed(page["events"])}
    replies = events | {
        "status": status,
        "replica": status["replicas"][0],
        "switch": switch,
        "policy": switch["config"],
        "fairness": engine.get("/prefill_fairness").json(),
        "lease": engine.post("/lease", json={"holder": "a", "ttl_s": 0.01}).json(),
        "page": page,
        "prefill": events["step event"]["prefills"][0],
        "completion": completion,
        "choice": completion["choices"][0],
        "chat choice": engine.post("/v1/chat/completions", json=chat).json()["choices"][0],
        "chat chunk": chunks[0]["choices"][0],
        "usage": completion["usage"],
        "model": engine.get("/v1/models").json()["data"][0],
        "tokenize": engine.post("/tokenize", json={"prompt": "a"}).json(),
        "detokenize": engine.post("/detokenize", json={"tokens": [1]}).json(),
    }
    assert {name: set(reply) for name, reply in replies.items()} == {
        name: set(keys.split()) for name, keys in KEYS.items()
    }


def test_the_metric_names(engine):
    lines = engine.get("/metrics").text.splitlines()
    assert {line.split()[2] for line in lines if line.startswith("# TYPE")} == set(METRICS.split())
