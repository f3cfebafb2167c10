"""An image server with OpenAI's route. It needs: pip install fastapi uvicorn

python examples/server.py black-forest-labs/FLUX.1-dev --recipe fp8 --device cuda
"""

import argparse
import base64
import io
import json
import secrets
import threading
import time
from typing import Any, Literal

import torch
import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.exceptions import HTTPException

import dqc

SIDE_MULTIPLE, LARGEST_SIDE = 16, 2048


class Request(BaseModel):
    """OpenAI's fields. Those that this server cannot honour take only the value that it gives anyway."""

    model_config = ConfigDict(extra="forbid")

    prompt: str = Field(min_length=1, max_length=4000)
    model: str | None = None
    size: str = "auto"
    n: int = Field(default=1, ge=1, le=4)
    output_format: Literal["png", "jpeg", "webp"] = "png"
    response_format: Literal["b64_json"] = "b64_json"
    background: Literal["auto", "opaque"] = "auto"
    quality: Literal["auto"] = "auto"
    stream: Literal[False] = False
    # It only names the caller, and asks for nothing.
    user: str | None = None
    # Not OpenAI's: pass it in `extra_body`.
    seed: int | None = Field(default=None, ge=0, lt=1 << 62)

    @model_validator(mode="before")
    @classmethod
    def null_means_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


def error_response(status: int, message: str, param: str | None = None) -> JSONResponse:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": param, "code": None}}, status)


def parse_size(text: str) -> dict[str, int]:
    sides = [int(side) if side.isdecimal() and len(side) < 6 else 0 for side in text.lower().split("x")]
    if len(sides) != 2 or any(side % SIDE_MULTIPLE or not 2 * SIDE_MULTIPLE <= side <= LARGEST_SIDE for side in sides):
        raise HTTPException(
            400, f"size must be WIDTHxHEIGHT, in multiples of {SIDE_MULTIPLE} from 32 to {LARGEST_SIDE}."
        )
    return {"width": sides[0], "height": sides[1]}


def create_app(pipe: Any, size: str, arguments: dict[str, Any], name: str = "dqc") -> FastAPI:
    """Compiles and warms up first, so the port opens only when the server is ready."""
    pipe.set_progress_bar_config(disable=True)
    stats = dqc.compile_blocks(pipe)
    dqc.warm_up(pipe, [parse_size(size)], **{**arguments, "num_inference_steps": 2})
    stats.forbid_recompiles = True
    # A pipeline's scheduler has state, so requests take turns.
    app, turn = FastAPI(), threading.Lock()

    @app.exception_handler(HTTPException)
    def refusal(request: object, error: HTTPException) -> JSONResponse:
        return error_response(error.status_code, error.detail)

    @app.exception_handler(RequestValidationError)
    def bad_field(request: object, error: RequestValidationError) -> JSONResponse:
        problem = error.errors()[0]
        field = next((part for part in problem["loc"][1:] if isinstance(part, str)), None)
        return error_response(400, f"{field or 'The body'}: {problem['msg']}.", field)

    @app.exception_handler(Exception)
    def failure(request: object, error: Exception) -> JSONResponse:
        return error_response(500, "The picture could not be made. The server's log says why.")

    def paint(prompt: str, seed: int, kind: str = "png", **options: Any) -> str:
        with turn:
            picture = pipe(prompt, generator=torch.Generator().manual_seed(seed), **arguments | options).images[0]
        if all(low == high for low, high in picture.getextrema()):
            raise HTTPException(500, "The model made a blank picture.")
        file = io.BytesIO()
        picture.save(file, kind)
        return base64.b64encode(file.getvalue()).decode()

    @app.post("/v1/images/generations")
    def generate(request: Request) -> dict[str, Any]:
        if request.model not in (None, name):
            raise HTTPException(400, "This server has another model. Leave model out.")  # Its name may be a path.
        sides = parse_size(size if request.size == "auto" else request.size)
        seed = secrets.randbits(32) if request.seed is None else request.seed
        data = [
            {"b64_json": paint(request.prompt, seed + number, request.output_format, **sides)}
            for number in range(request.n)
        ]
        return {"created": int(time.time()), "data": data, "output_format": request.output_format}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Async, so that it never queues behind pictures."""
        return {"status": "ok", "graphs": stats.graphs}

    @app.get("/health/generate")
    def health_by_generating() -> dict[str, Any]:
        """With a request's own steps, since a recipe may list some of them."""
        paint("a red circle", 0, "png", **parse_size(size))
        return {"status": "ok"}

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--recipe", help="a method or a recipe file; none for a dqc checkpoint")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", default="1024x1024", help="the default, and the one to warm up on")
    parser.add_argument("--arguments", type=json.loads, default={}, help="for the pipeline, as JSON")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    pipe = dqc.load(given.model, given.recipe, device=given.device)
    uvicorn.run(
        create_app(pipe, given.size, given.arguments, given.model),
        host=given.host,
        port=given.port,
        log_level="warning",
    )


if __name__ == "__main__":
    main()
