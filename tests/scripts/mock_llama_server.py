"""Takes the flags and gives the answers of one llama-server, ik_llama.cpp's if the first argument is "ik"."""

import argparse
import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

IK = sys.argv.pop(1) == "ik"
parser = argparse.ArgumentParser(allow_abbrev=False)
own = ["model-draft", "threads-draft"] if IK else ["log-verbosity"]
own += [] if IK else [f"spec-draft-{name}" for name in ("model", "threads", "n-max", "p-min")]
for name in ("model", "threads", "host", "port", "ctx-size", "parallel", "cache-ram", *own):
    parser.add_argument(f"--{name}")
parser.add_argument("--spec-type", choices=["draft:n_max=3,p_min=0.0" if IK else "draft-simple"])
if IK:
    parser.add_argument("--run-time-repack", action="store_true", required=True)
args = parser.parse_args()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self, answer=None):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer or {"status": "ok"}).encode())

    def do_POST(self):
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.do_GET({"tokens": [7]})
        count = question["n_predict"]
        timings = {"prompt_ms": 500, "predicted_ms": 1000}
        timings |= {"draft_n": 8, "draft_n_accepted": 4} if args.spec_type else {}
        answer = {"content": "text", "tokens_predicted": count, "timings": timings}
        return self.do_GET(answer if IK else answer | {"tokens": [1] * count})


HTTPServer((args.host, int(args.port)), Handler).serve_forever()
