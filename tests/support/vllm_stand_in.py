"""A server on loopback with vLLM's routes, for the tiny models. `faults` makes it misbehave as real ones have."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from tests.support.numpy_model import NumpyModel, log_softmax


class StandIn(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model = self.cached_model = NumpyModel(folder)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.requests, self.faults, self.key = [], set(), None
        self.spoil = lambda choice: None

    def reload(self, folder):
        if "hangs" in self.faults:
            time.sleep(5)
            return 200, {}
        if "out of memory" in self.faults:
            return 500, {"error": "CUDA out of memory while loading"}
        model = NumpyModel(folder)
        if "keeps its head" in self.faults:
            model.weights["lm_head.weight"] = self.model.weights["lm_head.weight"]
        self.model = model
        return 200, {}

    def complete(self, body):
        """Until the prefix cache is reset, it answers with the weights that filled it."""
        model, random = self.cached_model, np.random.default_rng(body["seed"])
        temperature, tokens, logprobs, finish = body["temperature"], [], [], "length"
        while finish == "length" and len(tokens) < body["max_tokens"]:
            logits = model.logits(body["prompt"] + tokens)[-1]
            tokens.append(int(np.argmax(logits + temperature * random.gumbel(size=len(logits)))))
            divisor = 1 if "raw log-probabilities" in self.faults else temperature or 1
            logprobs.append(float(log_softmax(logits / divisor)[tokens[-1]]))
            text = self.tokenizer.decode(tokens, skip_special_tokens=False)
            if tokens[-1] in body["stop_token_ids"] or any(stop in text for stop in body["stop"]):
                finish = "stop"
            elif "aborts" in self.faults:
                finish = "abort"
        choice = {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}, "finish_reason": finish}
        self.spoil(choice)
        return 200, {"choices": [choice]}

    def score(self, body):
        """As vLLM lists them: nothing for the first token, then the prompt's own token before the likeliest."""
        if "overloaded" in self.faults:
            return 503, {"error": "busy"}
        prompt, places = body["prompt"], [None]
        for token, logprobs in zip(prompt[1:], log_softmax(self.model.logits(prompt[:-1])), strict=True):
            order = np.argsort(-logprobs).tolist()
            listed = [token, *order[: body["prompt_logprobs"]]]
            places.append({one: {"logprob": logprobs[one], "rank": order.index(one) + 1} for one in listed})
        choice = {"text": "", "prompt_logprobs": places}
        self.spoil(choice)
        return 200, {"choices": [choice]}

    def answer(self, route, body):
        self.requests.append((route, body))
        if route == "/tokenize" and "no development routes" not in self.faults:
            return 200, {"tokens": self.tokenizer.encode(body["prompt"]).ids}
        if route == "/v1/completions" and "prompt_logprobs" in body:
            return self.score(body)
        if route == "/v1/models":
            return 200, {"data": [{"id": "tiny", "max_model_len": 512}]}
        if route == "/v1/completions":
            return self.complete(body)
        if "no development routes" in self.faults:
            return 404, {"detail": "Not Found"}
        if route == "/collective_rpc":
            return self.reload(Path(body["kwargs"]["weights_path"]))
        if "keeps its cache" not in self.faults:
            self.cached_model = self.model
        return 200, {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        if "dead" in self.server.faults:
            return
        if self.server.key and self.headers.get("Authorization") != f"Bearer {self.server.key}":
            status, reply = 401, {"error": f"{self.headers.get('Authorization')} is wrong"}
        else:
            status, reply = self.server.answer(self.path, body)
        with suppress(OSError):  # the client has given up
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    with StandIn(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
