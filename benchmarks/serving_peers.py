"""The servers that `serve` is compared with. Both take its JSON requests, and check nothing.

python benchmarks/serving_peers.py litserve|bare FILE.onnx PORT
"""

import sys

import numpy as np
import onnxruntime
import orjson


def load_session(path: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # A second thread would only take the load generator's core.
    return onnxruntime.InferenceSession(path, options)


def parse_tensor(message: dict) -> np.ndarray:
    (entry,) = message["inputs"]
    return np.array(entry["data"], np.float32).reshape(entry["shape"])


def serve_bare_route(path: str, port: int) -> None:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Route

    session = load_session(path)
    name = session.get_inputs()[0].name

    async def infer(request: object) -> Response:
        (y,) = session.run(None, {name: parse_tensor(orjson.loads(await request.body()))})
        return Response(orjson.dumps({"outputs": [{"data": y}]}, option=orjson.OPT_SERIALIZE_NUMPY))

    app = Starlette(routes=[Route("/predict", infer, methods=["POST"])])
    uvicorn.run(app, port=port, log_level="warning", access_log=False)


if sys.argv[1:2] == ["litserve"]:  # Its worker imports this file again, to find the class.
    import litserve

    class Api(litserve.LitAPI):
        def setup(self, device: str) -> None:
            self.session = load_session(sys.argv[2])
            self.name = self.session.get_inputs()[0].name

        def decode_request(self, request: dict) -> np.ndarray:
            return parse_tensor(request)[0]

        def predict(self, x: np.ndarray) -> np.ndarray:
            return self.session.run(None, {self.name: x})[0]

        def encode_response(self, output: np.ndarray) -> dict:
            return {"outputs": [{"data": output.tolist()}]}


if __name__ == "__main__":
    if sys.argv[1] == "bare":
        serve_bare_route(sys.argv[2], int(sys.argv[3]))
    else:
        server = litserve.LitServer(Api(max_batch_size=32, batch_timeout=0.001), accelerator="cpu")
        server.run(host="127.0.0.1", port=int(sys.argv[3]), log_level="warning", generate_client_file=False)
