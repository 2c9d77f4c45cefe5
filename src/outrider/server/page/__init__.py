"""The chat page at /. Its files are served as they are, and hold no data, so they need no key."""

from functools import partial
from importlib.resources import files

from fastapi import FastAPI, Response
from starlette.requests import Request

FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{x}.js": (f"{x}.js", "text/javascript") for x in ("chat", "markdown", "stages")},
}
# Even a fault in the page could not run what a model writes, or send it anywhere.
POLICY = (
    "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def add_page(app: FastAPI) -> None:
    for path, (name, kind) in FILES.items():
        app.add_route(path, partial(_serve, files(__name__).joinpath(name).read_bytes(), kind))


async def _serve(content: bytes, kind: str, request: Request) -> Response:
    return Response(
        content,
        headers={"content-security-policy": POLICY, "cache-control": "no-cache"},
        media_type=kind,
    )
