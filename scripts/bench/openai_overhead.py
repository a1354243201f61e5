"""`model=openai` against the openai client's own call on one question, on a loopback server of fixed latency."""

import base64
import io
import json
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import av
import numpy as np
import openai
from workload import footage_questions, parser_for, write_table

import vlmx
from vlmx.backends.vllm.openai_model import OpenAIModel

FRAME_COUNT = 8


def serve(latency_s: float) -> ThreadingHTTPServer:
    reply = json.dumps({"model": "m", "choices": [{"message": {"content": "A"}, "finish_reason": "stop"}]}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            time.sleep(latency_s)
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_: Any) -> None:
            """Only the result is printed."""

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def stock_call(client: openai.OpenAI, question: dict[str, Any]) -> tuple[float, float]:
    """Seconds spent on the frames, and on the request."""
    start = time.perf_counter()
    with av.open(question["video"]) as container:
        frames = list(container.decode(video=0))
    content: list[Any] = []
    for position in np.linspace(0, len(frames) - 1, FRAME_COUNT).astype(int):
        frames[position].to_image().save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        content.append({"type": "image_url", "image_url": {"url": url}})
    content.append({"type": "text", "text": "\n".join([question["question"], *question["options"]])})
    decoded = time.perf_counter()
    client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": content}], temperature=0, max_tokens=32
    )
    return decoded - start, time.perf_counter() - decoded


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--latency-s", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    (question,) = footage_questions(arguments.footage_dir, ["carphone_pristine.mp4"], per_video=1)
    url = f"http://127.0.0.1:{serve(arguments.latency_s).server_port}/v1"
    client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))
    stock_call(client, question)  # its imports are not timed
    ratios: dict[str, list[float]] = defaultdict(list)
    for _ in range(arguments.repeats):
        with tempfile.TemporaryDirectory() as folder:
            run = vlmx.evaluate(
                vlmx.Custom(write_table(Path(folder, "questions.jsonl"), [question])),
                OpenAIModel("m", base_url=url),
                Path(folder, "run"),
                settings=vlmx.Settings(frame_count=FRAME_COUNT, feature_replay=False),
                options=vlmx.RunOptions(allow_dirty=True),
            )
            (ours,) = (row["prediction"]["timing_s"] for row in run.rows())
        decode_s, request_s = stock_call(client, question)
        ratios["The request alone"].append(ours["generate"] / request_s)
        ratios["With decoding, in a new run"].append(sum(ours.values()) / (decode_s + request_s))
    for name, each in ratios.items():
        print(f"{name}: model=openai takes {statistics.median(each):.2f}x the stock call's time")


if __name__ == "__main__":
    main()
