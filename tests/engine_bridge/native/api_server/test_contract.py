"""The public routes and keys. Later releases may add to these, and may take nothing away.

The control routes' keys are in tests/console/released.txt.
"""

from tests.engine_bridge.calls import refusal, stream_events

ROUTES = """
    POST /v1/completions, POST /v1/chat/completions, GET /v1/models, POST /tokenize,
    POST /detokenize, GET /health, GET /metrics, GET /status, GET /policy, POST /policy,
    GET /prefill_fairness, POST /prefill_fairness, GET /telemetry, POST /reset_prefix_cache,
    POST /lease, DELETE /lease, POST /v1/responses
"""
KEYS = {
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
    vllm:spec_decode_num_drafts_total vllm:spec_decode_num_draft_tokens_total
    vllm:spec_decode_num_accepted_tokens_total vllm:request_params_n
    vllm:request_max_num_generation_tokens
    vllm:iteration_tokens_total_bucket vllm:iteration_tokens_total_count
    vllm:iteration_tokens_total_sum
"""


def test_the_routes(engine):
    for route in ROUTES.split(","):
        assert engine.http.request(*route.split(), json={}).status_code in (200, 400, 422), route
    refusal(engine.get("/nothing"), 404)
    refusal(engine.get("/v1/completions"), 405)


def test_the_keys(engine):
    completion = engine.complete(return_token_ids=True).json()
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    chunks = stream_events(engine.post("/v1/chat/completions", json=chat | {"stream": True}).text)
    replies = {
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
